package workloads

import "github.com/gradtrace/gradtrace/engine"

// emptyCache shows that cached memory is not leaked, and that the peak is made of live tensors:
// emptying the cache after every layer leaves it where it was, and a leaner model lowers it.
func emptyCache(e *engine.Engine, o Options) {
	tensor := e.Let("tensor", e.Zeros(1024, 1024))
	o.report(e, "a 4 MiB tensor")
	e.Let("alias", tensor)
	e.Del("alias")
	o.report(e, "after deleting a second name")
	e.Del("tensor")
	o.report(e, "after deleting the last name")
	e.EmptyCache()
	o.report(e, "after emptying the cache")

	design := wasteful
	if o.Fixed {
		design = lean
	}
	model := newResNet(e.Module("model", "ResNet"), design, 16)
	run := newTraining(e, model, e.SGD("optimizer", model.Module, 0.01, 0), o.scaled(64, 2), 3, 64, 64)

	e.Mark("never emptying")
	o.printf("never emptying: peak %s live", size(e.Peak(func() { run.train(o, 3) })))
	model.AfterForward = e.EmptyCache
	e.Mark("emptying after every layer")
	o.printf("emptying after every layer: peak %s live", size(e.Peak(func() { run.train(o, 3) })))
}
