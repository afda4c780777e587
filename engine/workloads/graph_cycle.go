package workloads

import "github.com/gradtrace/gradtrace/engine"

// graphCycle copies y, which was computed from x, back into x. Then x holds a CopySlices, which holds
// y's graph, which holds x. Counting references frees none of it, and no collector sees it.
func graphCycle(e *engine.Engine, o Options) {
	rows := o.scaled(1024, 1)
	x := e.Let("x", e.Uniform(0, 1, rows, 65536).SetRequiresGrad(true))
	y := e.Let("y", x.ClampMin(0).Pow(1).Sub(x.Neg().ClampMin(0).Pow(1)))
	o.report(e, "after the forward pass")

	x.SetRequiresGrad(false)
	for i := range rows {
		if o.Fixed {
			x.Select(0, i).Copy(y.Select(0, i).Detach())
		} else {
			x.Select(0, i).Copy(y.Select(0, i))
		}
	}
	e.Del("y")
	e.Del("x")
	o.report(e, "after deleting x and y")

	stats := e.Stats()
	o.printf("%d allocations, %d frees, %d live blocks, peak %s", stats.Allocations, stats.Frees, stats.LiveBlocks(), size(stats.PeakLiveBytes))
}
