//go:build cgo && linux

package sample

import (
	"math"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock"
	"github.com/google/go-cmp/cmp"

	"github.com/gradtrace/gradtrace/trace"
)

// The mock panics on any call that it was not given, as the real library dies.
func TestNothingIsCalledAfterAFailedInit(t *testing.T) {
	if _, err := openCards(&mock.Interface{InitFunc: func() nvml.Return { return nvml.ERROR_DRIVER_NOT_LOADED }}); err == nil {
		t.Error("no error")
	}
}

func TestWhatNVMLDoesNotKnowIsLeftOut(t *testing.T) {
	card := &mock.Device{
		GetMemoryInfoFunc: func() (nvml.Memory, nvml.Return) { return nvml.Memory{Total: 80, Used: 30}, nvml.SUCCESS },
		GetComputeRunningProcessesFunc: func() ([]nvml.ProcessInfo, nvml.Return) {
			return []nvml.ProcessInfo{{Pid: 1, UsedGpuMemory: 20}, {Pid: 2, UsedGpuMemory: math.MaxUint64}}, nvml.SUCCESS
		},
	}
	find := func(found bool) (nvml.Device, nvml.Return) {
		if !found {
			return nil, nvml.ERROR_NOT_FOUND
		}
		return card, nvml.SUCCESS
	}
	cards, err := openCards(&mock.Interface{
		InitFunc:                   func() nvml.Return { return nvml.SUCCESS },
		DeviceGetHandleByUUIDFunc:  func(uuid string) (nvml.Device, nvml.Return) { return find(uuid == "GPU-a") },
		DeviceGetHandleByIndexFunc: func(index int) (nvml.Device, nvml.Return) { return find(index == 5) },
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Setenv("CUDA_VISIBLE_DEVICES", "3, 5")
	device := trace.CUDA(1)
	whole := []Value{{trace.SampleDeviceUsed, device, 30}, {trace.SampleDeviceTotal, device, 80}}
	for _, test := range []struct {
		card string
		pid  int
		want []Value
	}{
		{"GPU-a", 1, append(whole[:2:2], Value{trace.SampleDeviceProcess, device, 20})},
		{"GPU-a", 2, whole},
		{VisibleCard(device), 99, whole},
		{"GPU-b", 1, nil},
	} {
		if diff := cmp.Diff(test.want, cards.Sample(test.card, device, test.pid)); diff != "" {
			t.Errorf("card %s, pid %d: %s", test.card, test.pid, diff)
		}
	}
}
