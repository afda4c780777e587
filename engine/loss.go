package engine

import "github.com/gradtrace/gradtrace/engine/backend"

// LogSoftmax returns the logarithm of the softmax along t's last dimension.
func (t *Tensor) LogSoftmax() *Tensor {
	e := t.engine
	defer e.begin("aten::log_softmax", t).end()
	e.expect(Float32, t)
	columns := int64(t.shape[t.dim(-1)])
	out := e.empty(Float32, t.shape...)
	e.launch(&backend.LogSoftmax{Out: out.address(), In: e.packed(t).address(), Rows: t.count() / columns, Columns: columns})
	if n := e.record("LogSoftmaxBackward0", out, t); n != nil {
		result := n.save("result", out)
		n.derive(func(grad *Tensor) *Tensor {
			defer e.begin("aten::_log_softmax_backward_data").end()
			return result.get().Exp().MulInPlace(grad.SumKeepDims(-1).Neg()).AddInPlace(grad)
		})
	}
	return out
}

// CrossEntropy returns the mean loss of scores t [batch, classes], given each row's class in targets.
func (t *Tensor) CrossEntropy(targets *Tensor) *Tensor {
	e := t.engine
	defer e.begin("aten::cross_entropy_loss", t, targets).end()
	e.expectDims(t, 2, "scores [batch, classes]")
	e.expectIndices(targets, t.shape[1])
	if len(targets.shape) != 1 || targets.shape[0] != t.shape[0] {
		e.fail("want one target for each row of shape %v, not shape %v", t.shape, targets.shape)
	}
	rows, columns := int64(t.shape[0]), int64(t.shape[1])
	scores, out := e.hold(t.LogSoftmax()), e.empty(Float32)
	e.launch(&backend.NLL{Loss: out.address(), Scores: scores.address(), Targets: e.packed(targets).address(), Rows: rows, Columns: columns})
	if n := e.record("NllLossBackward0", out, scores); n != nil {
		self, target := n.save("self", scores), n.save("target", targets)
		totalWeight := n.save("total_weight", e.hold(e.Full(float64(rows))))
		n.derive(func(grad *Tensor) *Tensor {
			defer e.begin("aten::nll_loss_backward").end()
			share, scoresGrad := e.hold(grad.Div(totalWeight.get())), e.empty(Float32, self.get().shape...)
			e.launch(&backend.NLLGrad{Loss: share.address(), Scores: scoresGrad.address(), Targets: e.packed(target.get()).address(), Rows: rows, Columns: columns})
			return scoresGrad
		})
	}
	return out
}
