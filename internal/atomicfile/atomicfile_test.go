//go:build unix

package atomicfile_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"testing"

	"github.com/gradtrace/gradtrace/internal/atomicfile"
)

func writeNew(w io.Writer) error {
	_, err := io.WriteString(w, "new")
	return err
}

// withOld moves to a directory that holds only the file "out".
func withOld(t *testing.T) {
	t.Helper()
	t.Chdir(t.TempDir())
	must(t, os.WriteFile("out", []byte("old"), 0o600))
}

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func expect(t *testing.T, path, want string) {
	t.Helper()
	if got, err := os.ReadFile(path); err != nil || string(got) != want {
		t.Errorf("%s holds %q (error %v), want %q", path, got, err, want)
	}
	if left, _ := fs.Glob(os.DirFS("."), ".*"); left != nil {
		t.Errorf("left behind: %q", left)
	}
}

func TestReplacingKeepsTheMode(t *testing.T) {
	withOld(t)
	must(t, atomicfile.Write(t.Context(), "out", nil, writeNew))
	expect(t, "out", "new")
	if info, err := os.Stat("out"); err != nil || info.Mode() != 0o600 {
		t.Errorf("got %v, error %v", info, err)
	}
}

func TestFailureOrInterruptKeepsTheOldFile(t *testing.T) {
	withOld(t)
	err := atomicfile.Write(t.Context(), "out", nil, func(w io.Writer) error {
		_, _ = w.Write(make([]byte, 1<<20))
		return io.ErrClosedPipe
	})
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if interrupted := atomicfile.Write(ctx, "out", nil, writeNew); !errors.Is(err, io.ErrClosedPipe) || !errors.Is(interrupted, context.Canceled) {
		t.Errorf("errors: %v, %v", err, interrupted)
	}
	expect(t, "out", "old")
}

func TestLinksAreWrittenThrough(t *testing.T) {
	withOld(t)
	must(t, os.Mkdir("sub", 0o700), os.Symlink("../out", "sub/link"), os.Symlink("absent", "dangling"))
	must(t, atomicfile.Write(t.Context(), "sub/link", nil, writeNew), atomicfile.Write(t.Context(), "dangling", nil, writeNew))
	expect(t, "out", "new")
	expect(t, "absent", "new")
}

func TestDeviceIsNotReplaced(t *testing.T) {
	file, err := atomicfile.Create(os.DevNull)
	must(t, err)
	if !file.Direct() {
		file.Discard()
		t.Fatal("the null device would be replaced")
	}
	must(t, writeNew(file), file.Commit())
}

func TestRedirectedStandardOutputIsNotReplaced(t *testing.T) {
	withOld(t)
	redirected, err := os.OpenFile("out", os.O_WRONLY|os.O_APPEND, 0)
	must(t, err)
	defer func(original *os.File) { os.Stdout = original }(os.Stdout)
	os.Stdout = redirected
	must(t, atomicfile.Write(t.Context(), fmt.Sprint("/dev/fd/", redirected.Fd()), nil, writeNew), redirected.Close())
	expect(t, "out", "oldnew")
}

func TestRefusals(t *testing.T) {
	withOld(t)
	must(t, os.Link("out", "hard"), os.Symlink("out", "soft"), os.Symlink("loop", "loop"))
	for path, says := range map[string]string{
		"./out": "also an input", "hard": "also an input", "soft": "also an input", ".": "is a directory", "": "empty",
		"absent/out": "no such file", "absent/": "no such file", "out/out": "not a directory", "loop": "symbolic links",
	} {
		err := atomicfile.Write(t.Context(), path, []string{"elsewhere", "out"}, writeNew)
		if err == nil || !strings.HasPrefix(err.Error(), "cannot write "+path+": ") || !strings.Contains(err.Error(), says) {
			t.Errorf("%q: got %v, want %q", path, err, says)
		}
	}
	expect(t, "out", "old")
}
