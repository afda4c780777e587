package diff

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestMatchPlaces(t *testing.T) {
	const (
		venv  = "/home/a/.venv/lib/python3.11/site-packages/"
		conda = `C:\conda\Lib\site-packages\`
	)
	for name, test := range map[string]struct {
		a, b []place
		want map[int]int // index in b to index in a
	}{
		"another install and version, with a shift that makes numbers collide": {
			a:    []place{{venv + "torch/optim/adam.py", 170, "_init_group", ""}, {venv + "torch/optim/adam.py", 174, "_init_group", ""}},
			b:    []place{{conda + `torch\optim\adam.py`, 174, "_init_group", ""}, {conda + `torch\optim\adam.py`, 178, "_init_group", ""}},
			want: map[int]int{0: 0, 1: 1},
		},
		"files of one name": {
			a:    []place{{"/a/encoder/model.py", 5, "forward", ""}, {"/a/decoder/model.py", 5, "forward", ""}},
			b:    []place{{"/b/decoder/model.py", 5, "forward", ""}, {"/b/encoder/model.py", 5, "forward", ""}},
			want: map[int]int{0: 1, 1: 0},
		},
		"unrelated files of one name": {
			a:    []place{{venv + "timm/utils.py", 5, "resize", ""}},
			b:    []place{{venv + "peft/utils.py", 9, "merge", ""}},
			want: map[int]int{},
		},
		"a renamed script with an edited line and a new one": {
			a: []place{{"train.py", 3, "<module>", "x = load()"}, {"train.py", 4, "<module>", "y = net(x)"}, {"train.py", 5, "<module>", "log.append(loss)"}},
			b: []place{
				{"fixed.py", 3, "<module>", "x = load()"}, {"fixed.py", 4, "<module>", "mask = torch.ones(3)"},
				{"fixed.py", 6, "<module>", "y  = net(x)"}, {"fixed.py", 7, "<module>", "log.append(loss.detach())"},
			},
			want: map[int]int{0: 0, 2: 1, 3: 2},
		},
		"repeated lines keep their order": {
			a:    []place{{"m.py", 10, "forward", "x = relu(x)"}, {"m.py", 12, "forward", "x = relu(x)"}},
			b:    []place{{"m.py", 12, "forward", "x = relu(x)"}, {"m.py", 14, "forward", "x = relu(x)"}},
			want: map[int]int{0: 0, 1: 1},
		},
		"a line moved into a function": {
			a:    []place{{"m.py", 1, "<module>", "net = Net()"}, {"m.py", 9, "<module>", "y = net(x)"}},
			b:    []place{{"m.py", 2, "step", "y = net(x)"}, {"m.py", 7, "<module>", "net = Net()"}},
			want: map[int]int{0: 1, 1: 0},
		},
	} {
		t.Run(name, func(t *testing.T) {
			want := map[place]place{}
			for b, a := range test.want {
				want[test.b[b]] = test.a[a]
			}
			if diff := cmp.Diff(want, matchPlaces(test.a, test.b), cmp.AllowUnexported(place{})); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestEveryLineSurvivesAMoveAndInsertedLines(t *testing.T) {
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 0))
		var a, b []place
		for file := range 5 {
			shift := 0
			for line := range 30 {
				shift += random.IntN(3)
				p := place{fmt.Sprintf("/opt/a/pkg/f%d.py", file), line + 1, fmt.Sprint("f", line/10), ""}
				if file%2 == 0 {
					p.source = fmt.Sprintf("x = op%d(x)", random.IntN(8))
				}
				a = append(a, p)
				b = append(b, place{fmt.Sprintf("/srv/pkg/f%d.py", file), p.line + shift, p.function, p.source})
			}
		}
		matches := matchPlaces(a, b)
		for i := range b {
			if matches[b[i]] != a[i] {
				t.Fatalf("seed %d: %v matched %v, want %v", seed, b[i], matches[b[i]], a[i])
			}
		}
	}
}
