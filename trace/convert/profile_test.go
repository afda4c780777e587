package convert

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/gradtrace/gradtrace/trace"
)

func memoryEvent(at int, address, bytes, total int64) dict {
	return dict{
		"ph": "i", "name": "[memory]", "pid": 7, "tid": 7, "ts": at,
		"args": dict{"Device Type": 1, "Device Id": 0, "Addr": address, "Bytes": bytes, "Total Allocated": total},
	}
}

func withArgument(event dict, key string, value any) dict {
	with(event["args"].(dict), key, value)
	return event
}

func onCPU(event dict) dict {
	return withArgument(withArgument(event, "Device Type", 0), "Device Id", -1)
}

func spanEvent(category, name string, start, end int) dict {
	return dict{"ph": "X", "cat": category, "name": name, "pid": 7, "tid": 7, "ts": start, "dur": end - start, "args": dict{}}
}

func profileOf(events ...dict) dict { return dict{"schemaVersion": 1, "traceEvents": events} }

func TestProfileStories(t *testing.T) {
	old := func(at int, bytes int64) dict {
		return with(memoryEvent(at, 0, 0, 0), "args", dict{"Device Type": 1, "Device Id": 0, "Bytes": bytes})
	}
	reserving := func(event dict, reserved int64) dict { return withArgument(event, "Total Reserved", reserved) }
	for name, test := range map[string]struct {
		events []dict
		want   []string
		notice string
	}{
		"earlier memory is the blocks that are freed, and one for the rest": {
			events: []dict{memoryEvent(1, 100, 10, 1010), memoryEvent(2, 200, -300, 710)},
			want:   []string{"alloc 700 flags=1", "alloc 300 flags=1", "alloc 10", "free 300"},
			notice: "before the profiler started",
		},
		"another thread allocates what this one frees": {
			events: []dict{memoryEvent(1, 100, 10, 10), memoryEvent(2, 300, 5, 65), memoryEvent(3, 200, -50, 15)},
			want:   []string{"alloc 10", "alloc 5", "alloc 50 flags=1", "free 50"},
			notice: "did not follow",
		},
		"another thread frees what this one allocated": {
			events: []dict{memoryEvent(1, 100, 10, 10), memoryEvent(2, 200, 20, 30), memoryEvent(3, 300, 5, 25)},
			want:   []string{"alloc 10", "alloc 20", "free 10", "alloc 5"},
			notice: "did not follow",
		},
		"no addresses and no totals": {
			events: []dict{old(1, 10), old(2, -70), old(3, -10)},
			want:   []string{"alloc 70 flags=1", "alloc 10", "free 70", "free 10"},
			notice: "no totals",
		},
		"shared memory is outside the total": {
			events: []dict{onCPU(memoryEvent(1, 100, 10, 10)), onCPU(memoryEvent(2, 200, 999, 0)), onCPU(memoryEvent(3, 200, -999, 0)), onCPU(memoryEvent(4, 400, -888, 0))},
			want:   []string{"alloc 10"},
			notice: "Shared memory",
		},
		"reserved bytes and a failure": {
			events: []dict{
				reserving(memoryEvent(1, 100, 10, 10), 64), reserving(memoryEvent(2, 200, 80, 90), 192), reserving(memoryEvent(3, 200, -80, 10), 192),
				reserving(with(memoryEvent(4, 0, 500, 10), "name", "[OutOfMemory]"), 64),
			},
			want:   []string{"segment_alloc 64 flags=1", "alloc 10", "segment_alloc 128", "alloc 80", "free 80", "segment_free 128", "oom 500 with 0 free"},
			notice: "out-of-memory",
		},
		"the optimizer's steps come before the profiler's": {
			events: []dict{
				spanEvent("user_annotation", "ProfilerStep#1", 0, 9), spanEvent("user_annotation", "Optimizer.step#SGD.step", 2, 3),
				spanEvent("gpu_user_annotation", "Optimizer.step#SGD.step", 5, 6), memoryEvent(4, 100, -10, 0), memoryEvent(1, 100, 10, 10),
			},
			want: []string{"alloc 10", "step", "free 10"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			a := imported(t, encoded(t, profileOf(test.events...)))
			if diff := cmp.Diff(test.want, a.story()); diff != "" {
				t.Errorf("events (-want +got):\n%s", diff)
			}
			if !a.noticed(test.notice) {
				t.Errorf("notices = %v, want %q", a.of(trace.KindNotice), test.notice)
			}
		})
	}
}

func TestProfileOrigins(t *testing.T) {
	sequenced := func(event dict) dict { return withArgument(event, "Sequence number", 5) }
	operators := []dict{
		spanEvent("user_annotation", "forward", 12, 60), sequenced(spanEvent("cpu_op", "aten::linear", 30, 40)), spanEvent("cpu_op", "aten::addmm", 31, 39),
		with(sequenced(spanEvent("cpu_op", "autograd::engine::evaluate_function: AddmmBackward0", 70, 90)), "tid", "8"),
		with(sequenced(spanEvent("cpu_op", "AddmmBackward0", 71, 89)), "tid", "8"), with(spanEvent("cpu_op", "aten::mm", 72, 88), "tid", "8"),
		memoryEvent(35, 100, 10, 10), with(memoryEvent(80, 200, 10, 20), "tid", 8),
	}
	python := []dict{
		spanEvent("python_function", "train.py(3): main", 0, 100), spanEvent("python_function", "torch/autograd/profiler.py(1): __enter__", 10, 14),
		spanEvent("python_function", "nn.Module: Net_0", 20, 50), spanEvent("python_function", "nn.Module: Linear_2", 25, 45),
		spanEvent("python_function", "torch/nn/modules/linear.py(9): forward", 26, 44), spanEvent("python_function", "<built-in function linear>", 27, 43),
	}
	const called = "main* > Net_0[Net_0] > Linear_2[Net_0.Linear_2] > forward"
	for _, test := range []struct {
		events []dict
		want   []string
	}{
		{operators, []string{"forward > aten::linear", "aten::linear", "", "forward > aten::linear > AddmmBackward0", "aten::mm", "AddmmBackward0"}},
		{slices.Concat(operators, python), []string{called, "aten::linear", "", called + " > AddmmBackward0", "aten::mm", "AddmmBackward0"}},
		{
			[]dict{withArgument(spanEvent("Operator", "aten::add", 1, 3), "Call stack", "/e/site-packages/lib.py(2): inner;train.py(8): outer"), memoryEvent(2, 100, 10, 10)},
			[]string{"outer* > inner", "aten::add", ""},
		},
	} {
		a := imported(t, encoded(t, profileOf(test.events...)))
		var got []string
		for _, e := range a.of(trace.KindAlloc) {
			got = append(got, a.spell(e.Stack), a.strings[e.Name], a.strings[a.nodes[e.Ref].Name])
		}
		if diff := cmp.Diff(test.want, got); diff != "" {
			t.Errorf("(-want +got):\n%s", diff)
		}
	}
}

// Whichever reports are missing, live bytes equal the total after each of the others, and never pass the highest.
func TestLiveBytesFollowTheProfilersTotal(t *testing.T) {
	for seed := range uint64(200) {
		rng := rand.New(rand.NewPCG(seed, 1))
		var events []dict
		var total, highest int64
		sizes, totals := map[int64]int64{}, map[time.Duration]int64{}
		for i := range 300 {
			address := 1 + rng.Int64N(30)
			bytes := -sizes[address]
			if bytes == 0 {
				bytes = 512 << rng.IntN(4)
			}
			sizes[address] += bytes
			total += bytes
			if i < 50 || rng.Uint64N(10) < seed%3 {
				continue
			}
			if len(events) == 0 {
				highest = total - bytes
			}
			totals[time.Duration(len(events))*time.Microsecond], highest = total, max(highest, total)
			events = append(events, memoryEvent(len(events), address, bytes, total))
		}
		a := imported(t, encoded(t, profileOf(events...)))

		got := map[time.Duration]int64{}
		var live int64
		for _, e := range a.of(trace.KindAlloc, trace.KindFree) {
			live += map[trace.Kind]int64{trace.KindAlloc: e.Bytes, trace.KindFree: -e.Bytes}[e.Kind]
			got[e.Time] = live
		}
		for at, live := range got {
			if live != totals[at] {
				t.Fatalf("seed %d: %d bytes live at %v, want %d", seed, live, at, totals[at])
			}
		}
		if peak := a.on(trace.CUDA(0)).peak; peak != highest {
			t.Fatalf("seed %d: peak = %d, want %d", seed, peak, highest)
		}
	}
}

func TestNanosecondsKeepEveryDigit(t *testing.T) {
	for text, want := range map[string]int64{
		"1752215573960744": 1752215573960744000, "1752215573960744.001": 1752215573960744001, "1419247333462.75": 1419247333462750, "1.5e3": 1500000, "nan": 0,
	} {
		if got := nanoseconds([]byte(text)); got != want {
			t.Errorf("nanoseconds(%s) = %d, want %d", text, got, want)
		}
	}
}
