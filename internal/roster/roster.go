// Package roster tells the processes that do a run's work from their launchers and workers, so
// that figures and comparisons are about the same ones.
package roster

import (
	"cmp"
	"slices"

	"github.com/gradtrace/gradtrace/analyze"
	"github.com/gradtrace/gradtrace/trace"
)

// Leading returns, in order of rank, the processes with steps of their own, or failing those the
// ones with tensors whose parent has none, or failing those all.
func Leading(processes []*analyze.ProcessTimeline) []*analyze.ProcessTimeline {
	allocating := map[trace.ProcessID]bool{}
	for _, p := range processes {
		allocating[p.ID] = len(p.Devices) > 0
	}
	leading := slices.DeleteFunc(slices.Clone(processes), func(p *analyze.ProcessTimeline) bool { return !hasOwnSteps(p) })
	if len(leading) == 0 {
		leading = slices.DeleteFunc(slices.Clone(processes), func(p *analyze.ProcessTimeline) bool {
			return !allocating[p.ID] || allocating[p.Info.Parent]
		})
	}
	if len(leading) == 0 {
		leading = slices.Clone(processes)
	}
	slices.SortStableFunc(leading, func(a, b *analyze.ProcessTimeline) int { return cmp.Compare(Rank(a.Process), Rank(b.Process)) })
	return leading
}

func hasOwnSteps(p *analyze.ProcessTimeline) bool {
	return p.Steps > 0 && p.StepsFrom != analyze.StepsParent
}

// Rank returns a process's rank, or -1 outside a distributed job.
func Rank(p analyze.Process) int {
	if p.Rank == nil {
		return -1
	}
	return *p.Rank
}

// Workers returns the sampled processes that a leading one started, directly or through a fork server.
func Workers(timeline *analyze.Timeline, leader trace.ProcessID) (workers []*analyze.ProcessTimeline) {
	family := map[trace.ProcessID]bool{leader: true}
	for _, p := range timeline.Processes { // a parent comes before its children
		if family[p.Info.Parent] && !hasOwnSteps(p) {
			if family[p.ID] = true; len(p.Host) > 0 {
				workers = append(workers, p)
			}
		}
	}
	return workers
}

// Problems returns the findings of that severity that concern any of the processes of the trace at
// path, including those that were folded into another process's.
func Problems(findings []analyze.Finding, path string, processes ...*analyze.ProcessTimeline) []analyze.Finding {
	among := func(found analyze.Process) bool {
		return slices.ContainsFunc(processes, func(p *analyze.ProcessTimeline) bool {
			return p.ID == found.ID && p.PID == found.PID && p.Process.Host == found.Host
		})
	}
	return slices.DeleteFunc(slices.Clone(findings), func(f analyze.Finding) bool {
		own := (f.Trace == "" || f.Trace == path) && among(f.Process)
		return f.Severity != analyze.Problem || !own && !slices.ContainsFunc(f.Also, among)
	})
}
