package diff

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gradtrace/gradtrace/analyze"
)

func site(file string, line int, function, source string) analyze.Site {
	return analyze.Site{File: file, Line: line, Function: function, Source: source}
}

func TestMatchSites(t *testing.T) {
	const (
		venv  = "/home/a/.venv/lib/python3.11/site-packages/"
		conda = `C:\conda\Lib\site-packages\`
	)
	for name, test := range map[string]struct {
		a, b []analyze.Site
		want map[int]int // index in b to index in a
	}{
		"another install and version, with a shift that makes numbers collide": {
			a:    []analyze.Site{site(venv+"torch/optim/adam.py", 170, "_init_group", ""), site(venv+"torch/optim/adam.py", 174, "_init_group", "")},
			b:    []analyze.Site{site(conda+`torch\optim\adam.py`, 174, "_init_group", ""), site(conda+`torch\optim\adam.py`, 178, "_init_group", "")},
			want: map[int]int{0: 0, 1: 1},
		},
		"files of one name": {
			a:    []analyze.Site{site("/a/encoder/model.py", 5, "forward", ""), site("/a/decoder/model.py", 5, "forward", "")},
			b:    []analyze.Site{site("/b/decoder/model.py", 5, "forward", ""), site("/b/encoder/model.py", 5, "forward", "")},
			want: map[int]int{0: 1, 1: 0},
		},
		"unrelated files of one name": {
			a:    []analyze.Site{site(venv+"timm/utils.py", 5, "resize", "")},
			b:    []analyze.Site{site(venv+"peft/utils.py", 9, "merge", "")},
			want: map[int]int{},
		},
		"a renamed script with an edited line and a new one": {
			a: []analyze.Site{site("train.py", 3, "<module>", "x = load()"), site("train.py", 4, "<module>", "y = net(x)"), site("train.py", 5, "<module>", "log.append(loss)")},
			b: []analyze.Site{
				site("fixed.py", 3, "<module>", "x = load()"), site("fixed.py", 4, "<module>", "mask = torch.ones(3)"),
				site("fixed.py", 6, "<module>", "y  = net(x)"), site("fixed.py", 7, "<module>", "log.append(loss.detach())"),
			},
			want: map[int]int{0: 0, 2: 1, 3: 2},
		},
		"repeated lines keep their order": {
			a:    []analyze.Site{site("m.py", 10, "forward", "x = relu(x)"), site("m.py", 12, "forward", "x = relu(x)")},
			b:    []analyze.Site{site("m.py", 12, "forward", "x = relu(x)"), site("m.py", 14, "forward", "x = relu(x)")},
			want: map[int]int{0: 0, 1: 1},
		},
		"a line moved into a function": {
			a:    []analyze.Site{site("m.py", 1, "<module>", "net = Net()"), site("m.py", 9, "<module>", "y = net(x)")},
			b:    []analyze.Site{site("m.py", 2, "step", "y = net(x)"), site("m.py", 7, "<module>", "net = Net()")},
			want: map[int]int{0: 1, 1: 0},
		},
	} {
		t.Run(name, func(t *testing.T) {
			want := map[analyze.Site]analyze.Site{}
			for b, a := range test.want {
				want[test.b[b]] = test.a[a]
			}
			if diff := cmp.Diff(want, matchSites(test.a, test.b)); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestEveryLineSurvivesAMoveAndInsertedLines(t *testing.T) {
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 0))
		var a, b []analyze.Site
		for file := range 5 {
			shift := 0
			for line := range 30 {
				shift += random.IntN(3)
				p := site(fmt.Sprintf("/opt/a/pkg/f%d.py", file), line+1, fmt.Sprint("f", line/10), "")
				if file%2 == 0 {
					p.Source = fmt.Sprintf("x = op%d(x)", random.IntN(8))
				}
				a = append(a, p)
				b = append(b, site(fmt.Sprintf("/srv/pkg/f%d.py", file), p.Line+shift, p.Function, p.Source))
			}
		}
		matches := matchSites(a, b)
		for i := range b {
			if matches[b[i]] != a[i] {
				t.Fatalf("seed %d: %v matched %v, want %v", seed, b[i], matches[b[i]], a[i])
			}
		}
	}
}
