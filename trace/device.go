package trace

import (
	"fmt"
	"strconv"
	"strings"
)

// Device is where a block lives: CPU, or a card as the process numbers it.
type Device uint8

// CPU is host memory.
const CPU Device = 0

// maxCUDAIndex is PyTorch's limit: its device index is a signed byte.
const maxCUDAIndex = 127

// CUDA returns the device that PyTorch calls cuda:index.
func CUDA(index int) Device { return Device(index + 1) }

// ParseDevice reads "cpu", "cuda" or "cuda:N".
func ParseDevice(name string) (Device, error) {
	switch name {
	case "cpu":
		return CPU, nil
	case "cuda":
		return CUDA(0), nil
	}
	digits, isCUDA := strings.CutPrefix(name, "cuda:")
	index, err := strconv.Atoi(digits)
	if !isCUDA || err != nil || index < 0 || index > maxCUDAIndex {
		return CPU, fmt.Errorf("unknown device %q: use cpu or cuda:N", name)
	}
	return CUDA(index), nil
}

// Index returns the card's number, or -1 for CPU.
func (d Device) Index() int { return int(d) - 1 }

func (d Device) String() string {
	if d == CPU {
		return "cpu"
	}
	return "cuda:" + strconv.Itoa(d.Index())
}

// MarshalText spells the device by name in JSON.
func (d Device) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// UnmarshalText is the inverse of MarshalText.
func (d *Device) UnmarshalText(text []byte) (err error) {
	*d, err = ParseDevice(string(text))
	return err
}
