package trace

import "strings"

// label is an entry of the kind or device dictionary.
type label struct {
	name     string
	checksum uint32
	code     uint8 // the Kind or Device
	restated bool
	known    bool
}

// kindLabels and deviceLabels are the dictionaries that a Writer stores. They never grow, which
// Arrow's file format would not allow.
var kindLabels, deviceLabels = func() (kinds, devices []label) {
	for kind := range kindCount {
		kinds = append(kinds, kindLabel(kind.String()), kindLabel(restatedPrefix+kind.String()))
	}
	for device := range CUDA(maxCUDAIndex) + 1 {
		devices = append(devices, deviceLabel(device.String()))
	}
	return kinds, devices
}()

// kindIndex is where an event's kind stands in kindLabels.
func kindIndex(e *Event) int {
	if e.Restated {
		return 2*int(e.Kind) + 1
	}
	return 2 * int(e.Kind)
}

func kindLabel(name string) label {
	entry := label{name: name, checksum: checksum([]byte(name))}
	name, entry.restated = strings.CutPrefix(name, restatedPrefix)
	for kind, spelled := range kindNames {
		if spelled == name {
			entry.code, entry.known = uint8(kind), true
		}
	}
	return entry
}

func deviceLabel(name string) label {
	device, err := ParseDevice(name)
	return label{name: name, checksum: checksum([]byte(name)), code: uint8(device), known: err == nil}
}

func names(labels []label) []string {
	names := make([]string, len(labels))
	for i, entry := range labels {
		names[i] = entry.name
	}
	return names
}
