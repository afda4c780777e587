//go:build linux

// Package enginetest gives the engine's tests a card: the fake driver, or with -card a real one.
package enginetest

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"testing"

	"github.com/ebitengine/purego"

	"github.com/gradtrace/gradtrace/trace"
)

var realCard = flag.Bool("card", false, "test on cuda:0 with the installed driver, in place of the fake one")

// Driver steers the fake driver of engine/cuda/testdata.
type Driver struct {
	Fail        func(call string, status int32) // makes one function fail from now on
	Count       func(call string)               // starts counting one function's calls
	Calls       func() int32
	Capacity    func(bytes uint64)
	Used        func() uint64
	Outstanding func() int32 // contexts, modules, allocations and handles that were not given back
	Forget      func()       // of those
}

// load builds the fakes and loads them. The loader then answers to their names with them.
var load = sync.OnceValues(func() (*Driver, error) {
	directory, err := os.MkdirTemp("", "fake-cuda-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(directory)
	_, here, _, _ := runtime.Caller(0)
	if output, err := exec.Command(filepath.Join(here, "../../../cuda/testdata/build_fakes"), directory).CombinedOutput(); err != nil {
		return nil, fmt.Errorf("building the fake driver: %w\n%s", err, output)
	}
	library, err := purego.Dlopen(filepath.Join(directory, "libcuda.so.1"), purego.RTLD_NOW)
	if err != nil {
		return nil, err
	}
	d := &Driver{}
	for name, function := range map[string]any{"fakeFail": &d.Fail, "fakeCount": &d.Count, "fakeCalls": &d.Calls,
		"fakeCapacity": &d.Capacity, "fakeUsed": &d.Used, "fakeOutstanding": &d.Outstanding, "fakeForget": &d.Forget} {
		purego.RegisterLibFunc(function, library, name)
	}
	for _, name := range []string{"libcublas.so.13", "libnvidia-ml.so.1"} {
		if _, err := purego.Dlopen(filepath.Join(directory, name), purego.RTLD_NOW); err != nil {
			return nil, err
		}
	}
	return d, nil
})

// Fake returns the fake driver in working order, and checks at the test's end that it got everything back.
func Fake(t *testing.T) *Driver {
	t.Helper()
	if *realCard {
		t.Skip("the fake driver and the real one cannot share a process")
	}
	d, err := load()
	if err != nil {
		t.Fatal(err)
	}
	d.Fail("", 0)
	d.Capacity(4 << 30)
	t.Cleanup(func() {
		if left := d.Outstanding(); left != 0 {
			t.Errorf("%d of the driver's resources were not given back", left)
		}
		d.Forget()
	})
	return d
}

// Card returns cuda:0, and whether that is a real card.
func Card(t *testing.T) (device trace.Device, isReal bool) {
	t.Helper()
	if !*realCard {
		Fake(t)
	}
	return trace.CUDA(0), *realCard
}

// OnEachDevice runs test on the CPU and on a card: the real one, or the fake with and without cuBLAS.
func OnEachDevice(t *testing.T, test func(*testing.T, trace.Device)) {
	t.Run("cpu", func(t *testing.T) { test(t, trace.CPU) })
	if *realCard {
		t.Run("card", func(t *testing.T) { test(t, trace.CUDA(0)) })
		return
	}
	t.Run("fake card", func(t *testing.T) {
		Fake(t)
		test(t, trace.CUDA(0))
	})
	t.Run("fake card without cuBLAS", func(t *testing.T) {
		Fake(t).Fail("cublasCreate_v2", 1)
		test(t, trace.CUDA(0))
	})
}
