package explain

import (
	"context"
	"errors"

	"github.com/gradtrace/gradtrace/analyze"
	"github.com/gradtrace/gradtrace/trace"
)

// Budget is what a run may use. With neither limit set, it is that there be no problem.
type Budget struct {
	MaxPeak   *int64 // live bytes, for each process and device
	MaxGrowth *int64 // bytes a step, for each process and device
	analyze.Filter
}

// Verdict says whether a run kept to a Budget.
type Verdict struct {
	Passed bool    `json:"passed"`
	Checks []Check `json:"checks"`
	// Findings are the run's problems. They fail it only if the budget sets no limit.
	Findings []analyze.Finding `json:"findings"`
	Warnings []string          `json:"warnings,omitempty"`
}

// Check is one limit, held against one process and device.
type Check struct {
	Name string `json:"check"` // "peak" or "growth"
	analyze.Process
	Device trace.Device `json:"device"`
	Bytes  int64        `json:"bytes"`
	Limit  int64        `json:"limit_bytes"`
	Passed bool         `json:"passed"`
}

// Hold checks traces against the budget. A run that cannot be judged is an error, and never a pass.
func (b Budget) Hold(ctx context.Context, traces ...*analyze.Trace) (*Verdict, error) {
	result, err := examine(ctx, traces)
	if err != nil {
		return nil, err
	}
	verdict := &Verdict{Passed: true, Checks: []Check{}, Findings: []analyze.Finding{}, Warnings: result.Warnings}
	selected, judged := false, false
	for _, p := range result.Processes {
		for _, peak := range p.Peaks {
			if !b.Selects(p.PID, peak.Device) {
				continue
			}
			selected, judged = true, judged || !p.TooShort
			verdict.check("peak", p.Process, peak.Device, peak.Bytes, b.MaxPeak)
			if !p.TooShort {
				verdict.check("growth", p.Process, peak.Device, result.growthOf(p, peak), b.MaxGrowth)
			}
		}
	}
	for _, f := range result.Findings {
		if f.Severity == analyze.Problem && b.Selects(f.PID, f.Device) {
			verdict.Findings = append(verdict.Findings, f)
		}
	}
	verdict.Findings = fold(verdict.Findings, result.Processes)
	if b.MaxPeak == nil && b.MaxGrowth == nil {
		verdict.Passed = len(verdict.Findings) == 0
	}
	switch {
	case !selected:
		return nil, errors.New("nothing to check: the trace has no allocations of such a process and device")
	case verdict.Passed && !judged && b.MaxGrowth != nil:
		return nil, errors.New("the run is too short to judge growth: it needs 5 steps or more")
	}
	return verdict, nil
}

func (v *Verdict) check(name string, p analyze.Process, device trace.Device, bytes int64, limit *int64) {
	if limit != nil {
		v.Checks = append(v.Checks, Check{name, p, device, bytes, *limit, bytes <= *limit})
		v.Passed = v.Passed && bytes <= *limit
	}
}

// growthOf adds to the growth of a device's tensors what was found to grow beside them.
func (r *Result) growthOf(p Summary, peak Peak) int64 {
	rate := peak.BytesPerStep
	for _, f := range r.Findings {
		if f.Trace != p.Trace || f.ID != p.ID || f.Device != peak.Device || f.Severity != analyze.Problem {
			continue
		}
		switch f.Kind {
		case analyze.NonTensorGrowth, analyze.HeapFragmentation:
			rate += f.BytesPerStep
		case analyze.RetainedGraph, analyze.GraphCycle:
			for _, part := range f.Parts[min(1, len(f.Parts)):] { // the first is its tensors
				rate += part.BytesPerStep
			}
		default:
		}
	}
	return rate
}
