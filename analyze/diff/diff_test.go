package diff_test

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/gradtrace/gradtrace/analyze"
	"github.com/gradtrace/gradtrace/analyze/diff"
	"github.com/gradtrace/gradtrace/analyze/explain"
	"github.com/gradtrace/gradtrace/trace"
	"github.com/gradtrace/gradtrace/trace/tracetest"
)

const leak = 256 << 10

func open(t *testing.T, path string) *analyze.Trace {
	t.Helper()
	opened, err := analyze.Open(t.Context(), path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = opened.Close() })
	return opened
}

// compareFiles also checks that each device's owners add up to the live bytes that attribute gives.
func compareFiles(t *testing.T, a, b string, options diff.Options) *diff.Result {
	t.Helper()
	traces := []*analyze.Trace{open(t, a), open(t, b)}
	explained, err := explain.Explain(t.Context(), traces...)
	if err != nil {
		t.Fatal(err)
	}
	options.Findings = explained.Findings
	result, err := diff.Compare(t.Context(), traces[0], traces[1], options)
	if err != nil {
		t.Fatal(err)
	}
	var owned diff.Amounts
	for _, owner := range result.Owners {
		if owner.Device != diff.Host {
			owned.Add(owner.Amounts)
		}
	}
	for i, bytes := range []int64{owned.A, owned.B} {
		attribution, err := traces[i].Attribute(t.Context(), result.At, analyze.ByRole, analyze.Filter{})
		if err != nil {
			t.Fatal(err)
		}
		for _, device := range attribution.Devices {
			bytes -= device.Live
		}
		if bytes != 0 {
			t.Errorf("the owners of run %c are %d bytes off its live bytes at %v", 'A'+i, bytes, result.At)
		}
	}
	return result
}

func compare(t *testing.T, a, b tracetest.Events, options diff.Options) *diff.Result {
	t.Helper()
	return compareFiles(t, tracetest.WriteFile(t, a), tracetest.WriteFile(t, b), options)
}

func edited(events tracetest.Events, edit func(*trace.Event)) tracetest.Events {
	for i := range events {
		edit(&events[i])
	}
	return events
}

func measure(t *testing.T, result *diff.Result, label string) diff.Measure {
	t.Helper()
	i := slices.IndexFunc(result.Measures, func(m diff.Measure) bool { return m.Label() == label })
	if i < 0 {
		t.Fatalf("no measure %q among %v", label, result.Measures)
	}
	return result.Measures[i]
}

func wantSummary(t *testing.T, result *diff.Result, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(result.Summary, phrase) {
			t.Errorf("the summary lacks %q: %s", phrase, result.Summary)
		}
	}
}

func TestALeakIsNamedWithItsRate(t *testing.T) {
	result := compare(t, tracetest.Training{Steps: 20}.Events(), tracetest.Training{Steps: 35, Leak: leak}.Events(), diff.Options{})
	first := result.Owners[0]
	if want := (diff.Amounts{B: 20 * leak, BPerStep: leak}); first.Name != "history[*]" || first.Amounts != want {
		t.Errorf("the first owner is %+v, want history[*] with %+v", first, want)
	}
	if result.Same || result.At != analyze.AtStep(20) {
		t.Errorf("same is %v at %v, want a difference at the last step of the shorter run", result.Same, result.At)
	}
	wantSummary(t, result, "part at step 1", "B's tensor memory on cpu grows 256 KiB a step faster", "held by history[*]", "Only B has retained-tensor")
}

func TestOneProgramDiffersInNothing(t *testing.T) {
	leaking := tracetest.Training{Seed: 1, Steps: 20, Leak: leak}
	for name, b := range map[string]tracetest.Events{
		"another seed":      tracetest.Training{Seed: 2, Steps: 20, Leak: leak}.Events(),
		"a longer run":      tracetest.Training{Steps: 2500, Leak: leak}.Events(),
		"too short to tell": tracetest.Training{Steps: 3, Leak: leak}.Events(),
		"a slower machine":  edited(leaking.Events(), func(e *trace.Event) { e.Time *= 40 }),
	} {
		t.Run(name, func(t *testing.T) {
			result := compare(t, leaking.Events(), b, diff.Options{})
			if !result.Same || len(result.Environment) != 0 {
				t.Errorf("they differ: %s", result.Summary)
			}
			wantSummary(t, result, "nothing that matters")
		})
	}
}

func TestSitesMatchAcrossPathsAndShiftedLines(t *testing.T) {
	program := tracetest.Training{Steps: 10, Leak: leak}
	moved := edited(program.Events(), func(e *trace.Event) {
		var frame trace.Frame
		if e.Kind == trace.KindFrame && json.Unmarshal([]byte(e.Text), &frame) == nil {
			frame.File = strings.NewReplacer("/home/ada/", `D:\work\`, "train.py", "main.py").Replace(frame.File)
			frame.Line += 12 // the weights' line gets the number of the leak's
			text, _ := json.Marshal(frame)
			e.Text = string(text)
		}
	})
	result := compare(t, program.Events(), moved, diff.Options{By: analyze.BySite})
	var names []string
	for _, owner := range result.Owners {
		if names = append(names, owner.Name); owner.Gap() != 0 || owner.GapPerStep() != 0 {
			t.Errorf("%+v differs", owner)
		}
	}
	if want := []string{"train.py:22", "train.py:10"}; !slices.Equal(names, want) {
		t.Errorf("sites are %q, want %q", names, want)
	}
}

func TestACardAgainstTheCPU(t *testing.T) {
	onCard := func(program tracetest.Training) tracetest.Events {
		return edited(program.Events(), func(e *trace.Event) {
			isBlock := e.Kind == trace.KindObject && e.Flags == trace.Flags(trace.ObjectBlock)
			if isBlock || slices.Contains([]trace.Kind{trace.KindAlloc, trace.KindFree, trace.KindRetain, trace.KindRole}, e.Kind) {
				e.Device = trace.CUDA(1)
			} else if e.Kind == trace.KindSample {
				e.Bytes = 300 << 20
			}
		})
	}
	result := compare(t, tracetest.Training{Steps: 20, Leak: leak}.Events(), onCard(tracetest.Training{Steps: 20, Leak: 3 * leak}), diff.Options{})
	if first := result.Owners[0]; first.Device != "cpu/cuda:1" || first.Name != "history[*]" || first.APerStep != leak || first.BPerStep != 3*leak {
		t.Errorf("the first owner is %+v", first)
	}
}

func TestAPeakAloneIsComparedByModuleAndNode(t *testing.T) {
	result := compare(t, tracetest.Training{Steps: 10, Spike: 4}.Events(), tracetest.Training{Steps: 10}.Events(), diff.Options{})
	if result.At != analyze.AtPeak() || result.By != diff.ByModuleAndNode {
		t.Fatalf("compared at %v by %s", result.At, result.By)
	}
	if !slices.ContainsFunc(result.Owners, func(o diff.Owner) bool { return o.Name == "Net.layers.1: TanhBackward0" && o.A > 3*o.B && o.B > 0 }) {
		t.Errorf("no layer and node among %+v", result.Owners)
	}
	wantSummary(t, result, "A's peak on cpu", "ReluBackward0", "Net.layers.")
}

func TestGrowthIsSharedAmongTheModulesOfOneLine(t *testing.T) {
	var events tracetest.Events
	define := trace.NewDefiner(&events)
	events.Write(trace.Process{PID: 1}.Event(1, 0))
	modules := []uint64{define.Module("Net.left"), define.Module("Net.right")}
	for step := range uint64(10) {
		for _, module := range modules {
			stack := define.Stack(0, define.Frame(trace.Frame{File: "net.py", Line: 5, Module: module}))
			events.Write(trace.Event{Kind: trace.KindAlloc, Process: 1, ID: (2*step + module) << 20, Bytes: leak, Stack: stack})
		}
		events.Write(trace.Event{Kind: trace.KindStep, Process: 1, ID: step + 1})
	}
	owners := compare(t, events, events, diff.Options{By: analyze.ByModule}).Owners
	if len(owners) != 2 || owners[0].APerStep != leak || owners[1].APerStep != leak {
		t.Errorf("the owners are %+v", owners)
	}
}

func TestTheOddRankStandsOut(t *testing.T) {
	job := tracetest.Training{Steps: 12, Ranks: 3, Leak: 64}
	odd := edited(job.Events(), func(e *trace.Event) {
		if e.Process == 2 && e.Kind == trace.KindAlloc && e.Bytes == job.Leak {
			e.Bytes, e.Requested = leak, leak
		}
	})
	result := compare(t, job.Events(), odd, diff.Options{})
	wantSummary(t, result, "in rank 1 alone", "history[*]")
	if first := result.Owners[0]; first.Process != "rank 1" || first.GapPerStep() != leak-job.Leak {
		t.Errorf("the first owner is %+v", first)
	}
}

func TestRunsWithNothingInCommon(t *testing.T) {
	idle := tracetest.Events{trace.Process{PID: 1}.Event(1, 0)}
	result := compare(t, idle, tracetest.Training{Steps: 6, Leak: leak}.Events(), diff.Options{})
	if result.Same || result.At != analyze.AtEnd() {
		t.Errorf("at %v: %s", result.At, result.Summary)
	}
	card := trace.CUDA(0)
	path := tracetest.WriteFile(t, idle)
	if _, err := diff.Compare(t.Context(), open(t, path), open(t, path), diff.Options{Device: &card}); err == nil {
		t.Error("a device that neither run has was accepted")
	}
}

func TestAMallocSettingExplainsTheHeap(t *testing.T) {
	result := compareFiles(t, "../../fixtures/diff/default.arrow", "../../fixtures/diff/mmap-threshold.arrow", diff.Options{})
	if nodes := measure(t, result, "autograd nodes"); nodes.Differs || nodes.APerStep == 0 || nodes.APerStep != nodes.BPerStep {
		t.Errorf("the graph does not grow alike: %+v", nodes)
	}
	if live := measure(t, result, "cpu live tensors"); live.Differs || live.GapPerStep() != 0 {
		t.Errorf("the tensors do not grow alike: %+v", live)
	}
	if heap := result.Owners[0]; heap.Name != "free but kept by malloc" || heap.APerStep < 256<<10 || heap.APerStep < 10*heap.BPerStep {
		t.Errorf("the first owner is %+v", heap)
	}
	if first := result.Environment[0]; first.Key != "env.MALLOC_MMAP_THRESHOLD_" || !first.Suspect || first.B != "65536" {
		t.Errorf("the first setting is %+v", first)
	}
	wantSummary(t, result, "graph grows alike", "A's RSS outside tensors grows", "history[*]", "MALLOC_MMAP_THRESHOLD_")
}

func TestSitesMatchAcrossInstalls(t *testing.T) {
	result := compareFiles(t, "../../fixtures/diff/default.arrow", "../../fixtures/diff/other-install.arrow", diff.Options{By: analyze.BySite})
	sites := slices.DeleteFunc(result.Owners, func(o diff.Owner) bool { return o.Device == diff.Host })
	if len(sites) < 4 || len(result.Edits) != 0 {
		t.Fatalf("%d sites and %d edits", len(sites), len(result.Edits))
	}
	for _, site := range sites {
		if site.Gap() != 0 || site.GapPerStep() != 0 {
			t.Errorf("%s differs: %+v", site.Name, site.Amounts)
		}
	}
	if !slices.ContainsFunc(result.Environment, func(s diff.Setting) bool { return s.Key == trace.EnvPyTorch }) {
		t.Error("the runs have the same PyTorch")
	}
}
