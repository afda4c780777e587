package torch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/gradtrace/gradtrace/internal/atomicfile"
)

// Build compiles the probe for install into folder, unless it is there, and returns its path.
// Runs that start together wait for one of them to do it. It says on log when it compiles.
func Build(ctx context.Context, install Install, folder string, log io.Writer) (string, error) {
	if err := install.CheckTorch(); err != nil {
		return "", err
	}
	probe := filepath.Join(folder, install.ProbeName)
	if exists(probe) {
		return probe, nil
	}
	compiler, err := Compiler()
	if err = errors.Join(err, install.CheckHeaders()); err != nil {
		return "", err
	}
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return "", err
	}
	lock, err := os.OpenFile(probe+".lock", os.O_CREATE|os.O_WRONLY, 0o666)
	if err != nil {
		return "", err
	}
	defer os.Remove(lock.Name())
	defer lock.Close()
	// A file system without locks only costs a second build: each appears whole, by a rename.
	if errors.Is(unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK) {
		fmt.Fprintln(log, "gradtrace: waiting for another run to compile the probe")
		_ = unix.Flock(int(lock.Fd()), unix.LOCK_EX)
	}
	if exists(probe) {
		return probe, nil
	}
	fmt.Fprintf(log, "gradtrace: compiling the probe for PyTorch %s and Python %s; this happens once, and takes about a minute\n",
		install.TorchVersion, install.PythonVersion)
	scratch, err := os.MkdirTemp("", "gradtrace-build-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(scratch)
	b := build{install: install, compiler: compiler, folder: scratch, log: probe + ".log"}
	if err := b.run(ctx); err != nil {
		return "", fmt.Errorf("compiling the probe for PyTorch %s: %w", install.TorchVersion, err)
	}
	return probe, atomicfile.Write(ctx, probe, nil, func(w io.Writer) error {
		library, err := os.ReadFile(filepath.Join(scratch, "probe.so"))
		if err == nil {
			_, err = w.Write(library)
		}
		return err
	})
}

const cudaUnit = "cuda_feed.cpp"

type build struct {
	install  Install
	compiler []string
	folder   string
	log      string // where the compiler's complaints go
}

func (b build) run(ctx context.Context) error {
	if err := b.writeSources(); err != nil {
		return err
	}
	units := map[string][]string{"probe.cpp": b.cxxFlags(), "cpython.c": {"-x", "c", "-std=gnu11"}}
	libraries := []string{"-lc10", "-ltorch_cpu", "-ltorch_python", "-ldl"}
	if b.install.CUDA != "" {
		units[cudaUnit] = append([]string{"-I", "shims"}, b.cxxFlags()...)
		libraries = append(libraries, "-lc10_cuda")
	}
	// No run-time path: the probe binds to the libraries that the process has already loaded.
	link := []string{"-shared", "-o", "probe.so", "-L", filepath.Join(b.install.Torch, "lib")}
	compiling, compileCtx := errgroup.WithContext(ctx)
	for unit, flags := range units {
		link = append(link, unit+".o")
		common := []string{"-O2", "-fPIC", "-fvisibility=hidden", "-DNDEBUG", "-isystem", b.install.Include, "-c", unit, "-o", unit + ".o"}
		compiling.Go(func() error {
			err := b.compile(compileCtx, slices.Concat(flags, common))
			if err != nil && unit == cudaUnit {
				// The shims cover the releases that we know. A later one may need NVIDIA's own headers.
				return b.compile(compileCtx, slices.Concat(b.cxxFlags(), b.install.cudaIncludeFlags(), common))
			}
			return err
		})
	}
	if err := compiling.Wait(); err != nil {
		return err
	}
	return b.compile(ctx, append(link, libraries...))
}

func (b build) writeSources() error {
	header := filepath.Join(b.install.headers(), "torch/csrc/autograd/generated/Functions.h")
	functions, err := os.ReadFile(header)
	if err != nil {
		return fmt.Errorf("this PyTorch lacks its C++ headers: %w", err)
	}
	fields, err := savedFields(string(functions))
	if err != nil {
		return fmt.Errorf("%s: %w", header, err)
	}
	return errors.Join(
		unpack("probe", b.folder),
		os.WriteFile(filepath.Join(b.folder, "wire.h"), []byte(wireHeader()), 0o644),
		os.WriteFile(filepath.Join(b.folder, "saved_fields.inc"), []byte(fields), 0o644),
	)
}

func (b build) cxxFlags() []string {
	include := b.install.headers()
	standard, abi := "-std=c++17", "0"
	if extensions, _ := os.ReadFile(filepath.Join(b.install.Torch, "utils/cpp_extension.py")); strings.Contains(string(extensions), "'-std=c++20'") {
		standard = "-std=c++20"
	}
	if b.install.CXX11ABI {
		abi = "1"
	}
	flags := []string{
		standard, "-D_GLIBCXX_USE_CXX11_ABI=" + abi,
		"-fno-access-control", "-Wno-invalid-offsetof", // the probe reads PyTorch's private fields
		"-I", ".", "-isystem", include, "-isystem", filepath.Join(include, "torch/csrc/api/include"),
	}
	if b.install.CUDA != "" {
		flags = append(flags, "-DGRADTRACE_CUDA")
	}
	return flags
}

func (b build) compile(ctx context.Context, arguments []string) error {
	command := exec.CommandContext(ctx, b.compiler[0], slices.Concat(b.compiler[1:], arguments, strings.Fields(os.Getenv(flagsVariable)))...)
	command.Dir = b.folder
	command.WaitDelay = time.Second // a cancelled compiler's children keep its output open
	complaints, err := command.CombinedOutput()
	if err == nil || ctx.Err() != nil {
		return ctx.Err()
	}
	_ = os.WriteFile(b.log, fmt.Appendf(nil, "%s\n%s", command, complaints), 0o644) // the first error is told either way
	for line := range strings.Lines(string(complaints)) {
		if strings.Contains(line, "error") {
			return fmt.Errorf("%s (the whole output is in %s)", strings.TrimSpace(line), b.log)
		}
	}
	return fmt.Errorf("%s: %w (its output is in %s)", b.compiler[0], err, b.log)
}

// headers returns the folder of PyTorch's C++ headers. Conda keeps them, and the libraries that the
// package links to, in the environment's own folders.
func (i Install) headers() string {
	library, _ := filepath.EvalSymlinks(filepath.Join(i.Torch, "lib/libc10.so"))
	if beside := filepath.Join(library, "../../include"); library != "" && exists(filepath.Join(beside, "torch")) {
		return beside
	}
	return filepath.Join(i.Torch, "include")
}

// cudaIncludeFlags finds NVIDIA's headers in the packages that PyTorch's wheels and conda builds bring.
func (i Install) cudaIncludeFlags() (flags []string) {
	for _, pattern := range []string{
		filepath.Join(i.Torch, "../nvidia/*/include"),
		filepath.Join(i.Torch, "../triton/backends/nvidia/include"),
		filepath.Join(i.headers(), "../targets/*/include"),
	} {
		folders, _ := filepath.Glob(pattern)
		for _, folder := range folders {
			flags = append(flags, "-isystem", folder)
		}
	}
	return flags
}
