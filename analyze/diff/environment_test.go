package diff

import (
	"path"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gradtrace/gradtrace/trace"
)

func TestSuspectsFollowTheSymptom(t *testing.T) {
	a := trace.Environment{"os": "linux", "pytorch": "2.5.1", "driver": "535", "python.executable": "/a/python", "package.timm": "0.9"}
	b := trace.Environment{
		"os": "linux", "pytorch": "2.10.0", "driver": "570", "python.executable": "/b/python", "package.timm": "1.0",
		"env.MALLOC_MMAP_THRESHOLD_": "65536", "cuda.alloc_conf": "expandable_segments:True",
	}
	for name, test := range map[string]struct {
		found [symptoms]float64
		want  []string
	}{
		"heap":    {[symptoms]float64{inHeap: 1}, []string{"env.MALLOC_MMAP_THRESHOLD_", "pytorch"}},
		"tensors": {[symptoms]float64{inTensors: 1}, []string{"pytorch", "package.timm"}},
		"cache":   {[symptoms]float64{inCache: 1}, []string{"cuda.alloc_conf", "pytorch"}},
		"context": {[symptoms]float64{inContext: 1}, []string{"driver", "pytorch", "cuda.alloc_conf"}},
		"mostly tensors": {
			[symptoms]float64{inTensors: 1, inHeap: 0.22},
			[]string{"pytorch", "package.timm", "env.MALLOC_MMAP_THRESHOLD_"},
		},
		"no difference": {},
	} {
		t.Run(name, func(t *testing.T) {
			differing, shared := compareEnvironments(a, b, test.found)
			if len(differing) != 6 || len(shared) != 1 {
				t.Fatalf("%d settings differ and %d agree, want 6 and 1", len(differing), len(shared))
			}
			var suspects []string
			for i, setting := range differing {
				if setting.Suspect {
					suspects = append(suspects, setting.Key)
				}
				if setting.Suspect != (i < len(test.want)) {
					t.Errorf("%s is out of order", setting.Key)
				}
			}
			if diff := cmp.Diff(test.want, suspects); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestWhatATraceCouldNotRecordIsNoSuspect(t *testing.T) {
	recorded := trace.Environment{"os": "linux", "pytorch": "2.5.1", "env.MALLOC_ARENA_MAX": "2"}
	differing, _ := compareEnvironments(recorded, nil, [symptoms]float64{inTensors: 1, inHeap: 1})
	for _, setting := range differing {
		if setting.Suspect {
			t.Errorf("%s is a suspect", setting.Key)
		}
	}
}

func TestPatternsAreWellFormed(t *testing.T) {
	for _, c := range causes {
		for pattern := range strings.FieldsSeq(c.patterns) {
			if _, err := path.Match(pattern, ""); err != nil {
				t.Errorf("%q: %v", pattern, err)
			}
		}
	}
}
