//go:build linux

package engine_test

import (
	_ "embed"
	"encoding/json"
	"maps"
	"math"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/gradtrace/gradtrace/engine"
	"github.com/gradtrace/gradtrace/engine/internal/enginetest"
	"github.com/gradtrace/gradtrace/trace"
)

//go:embed testdata/pytorch_ops.json
var pytorchJSON []byte

// outcome is a case of testdata/pytorch_ops.py, as PyTorch or the engine computed it.
type outcome struct {
	Inputs    [][]int
	Shape     []int
	Nodes     []string
	Values    []float32
	Gradients [][]float32
}

func pytorch(t *testing.T) (outcomes map[string]outcome) {
	t.Helper()
	if err := json.Unmarshal(pytorchJSON, &outcomes); err != nil {
		t.Fatal(err)
	}
	return outcomes
}

func patternValues(seed int, shape []int) []float32 {
	count := 1
	for _, size := range shape {
		count *= size
	}
	values := make([]float32, count)
	for i := range values {
		n := (i + 7*seed + 3) % 101
		values[i] = (float32(n*n*n%101) - 50.5) / 40
	}
	return values
}

func pattern(e *engine.Engine, seed int, shape ...int) *tensor {
	return e.FromFloats(patternValues(seed, shape), shape...)
}

func sampleStride(count, most int) int { return (count + most - 1) / most }

func sample(values []float32) (kept []float32) {
	for i := 0; i < len(values); i += sampleStride(len(values), 40) {
		kept = append(kept, values[i])
	}
	return kept
}

var roughly = cmp.Options{cmpopts.EquateApprox(2e-4, 2e-4), cmpopts.EquateEmpty()}

type operation func(e *engine.Engine, x []*tensor) *tensor

// statement turns a write in place into an operation that returns what it wrote to.
func statement(write func(x *tensor, others []*tensor)) operation {
	return func(e *engine.Engine, x []*tensor) *tensor {
		written := e.Let("written", x[0].Clone())
		write(written, x[1:])
		return written
	}
}

func batchNorm(training bool) operation {
	return func(e *engine.Engine, x []*tensor) *tensor {
		return x[0].BatchNorm(x[1], x[2], pattern(e, 5, x[1].Shape()...), pattern(e, 6, x[1].Shape()...).Exp(), training)
	}
}

type lookup func(table, indices *tensor) *tensor

var dense, sparse lookup = (*tensor).Embedding, (*tensor).SparseEmbedding

func twoLookups(first, second lookup) operation {
	return func(e *engine.Engine, x []*tensor) *tensor {
		return first(x[0], e.FromInts([]int64{4, 0, 4}, 3)).Mul(second(x[0], e.FromInts([]int64{1, 4, 2}, 3)))
	}
}

func slogdet(_ *engine.Engine, x []*tensor) *tensor {
	sign, logAbs := x[0].SLogDet()
	return logAbs.Mul(sign)
}

func unary(f func(*tensor) *tensor) operation {
	return func(_ *engine.Engine, x []*tensor) *tensor { return f(x[0]) }
}

func binary(f func(x, y *tensor) *tensor) operation {
	return func(_ *engine.Engine, x []*tensor) *tensor { return f(x[0], x[1]) }
}

func conv(stride, padding int) operation {
	return binary(func(x, w *tensor) *tensor { return x.Conv2d(w, nil, stride, padding) })
}

var operations = map[string]operation{
	"add":               binary((*tensor).Add),
	"add to itself":     unary(func(x *tensor) *tensor { return x.Add(x) }),
	"sub":               binary((*tensor).Sub),
	"mul":               binary((*tensor).Mul),
	"mul by a constant": func(e *engine.Engine, x []*tensor) *tensor { return x[0].Mul(pattern(e, 4, 3, 4)) },
	"div":               binary(func(x, y *tensor) *tensor { return x.Div(y.Exp()) }),
	"neg":               unary((*tensor).Neg),
	"scalars":           unary(func(x *tensor) *tensor { return x.MulScalar(2.5).AddScalar(3) }),
	"pow": unary(func(x *tensor) *tensor {
		return x.Pow(0).Add(x.Pow(1)).Add(x.Pow(2)).Add(x.Pow(3)).Add(x.Exp().Pow(-0.7))
	}),
	"relu":                 unary((*tensor).ReLU),
	"clamp_min":            unary(func(x *tensor) *tensor { return x.ClampMin(0.3) }),
	"exp log sqrt":         unary(func(x *tensor) *tensor { return x.Exp().AddScalar(1).Log().Sqrt() }),
	"tanh":                 unary((*tensor).Tanh),
	"sigmoid":              unary((*tensor).Sigmoid),
	"long strided rows":    binary(func(x, y *tensor) *tensor { return x.T().Mul(y) }),
	"sum":                  unary(func(x *tensor) *tensor { return x.Sum() }),
	"sum of dims":          unary(func(x *tensor) *tensor { return x.Sum(0, -2) }),
	"sum of a long dim":    unary(func(x *tensor) *tensor { return x.SumKeepDims(1) }),
	"sum of a wide matrix": unary(func(x *tensor) *tensor { return x.Sum(0) }),
	"mean":                 unary(func(x *tensor) *tensor { return x.T().Mean() }),
	"mean of dims":         unary(func(x *tensor) *tensor { return x.MeanKeepDims(0, 2, 3) }),
	"mean of a unit dim":   unary(func(x *tensor) *tensor { return x.Mean(1) }),
	"view":                 unary(func(x *tensor) *tensor { return x.View(2, -1, 3) }),
	"reshape":              unary(func(x *tensor) *tensor { return x.Transpose(0, -1).Reshape(6, 4) }),
	"expand":               unary(func(x *tensor) *tensor { return x.Expand(2, 3, 4) }),
	"select and narrow":    unary(func(x *tensor) *tensor { return x.Narrow(2, 1, 3).Select(1, 2) }),
	"detach":               unary(func(x *tensor) *tensor { return x.Add(x.Sub(x).Detach().Exp()) }),
	"matmul":               binary((*tensor).MatMul),
	"matmul of transposes": binary(func(x, y *tensor) *tensor { return x.T().MatMul(y.T()) }),
	"matmul of parts":      binary(func(x, y *tensor) *tensor { return x.Narrow(1, 1, 3).MatMul(y.Expand(3, 2)) }),
	"matmul of vectors":    binary((*tensor).MatMul),
	"linear":               func(_ *engine.Engine, x []*tensor) *tensor { return x[0].Linear(x[1], x[2]) },
	"linear without bias":  binary(func(x, w *tensor) *tensor { return x.Linear(w, nil) }),

	"conv2d":                   func(_ *engine.Engine, x []*tensor) *tensor { return x[0].Conv2d(x[1], x[2], 1, 1) },
	"conv2d with a stride":     conv(2, 0),
	"conv2d mostly padding":    conv(2, 3),
	"conv2d of a transpose":    binary(func(x, w *tensor) *tensor { return x.Transpose(2, 3).Conv2d(w, nil, 2, 0) }),
	"conv2d in chunks":         conv(1, 3),
	"batch norm":               batchNorm(true),
	"batch norm of rows":       batchNorm(true),
	"batch norm in evaluation": batchNorm(false),
	"running statistics": func(e *engine.Engine, x []*tensor) *tensor {
		mean, variance := e.Let("mean", e.Zeros(3)), e.Let("variance", e.Full(1, 3))
		x[0].BatchNorm(x[1], x[2], mean, variance, true).Discard()
		return x[0].BatchNorm(x[1], x[2], mean, variance, false)
	},
	"max pool":     unary(func(x *tensor) *tensor { return x.MaxPool2d(3, 2, 1) }),
	"average pool": unary(func(x *tensor) *tensor { return x.AvgPool2d(3, 2, 1) }),

	"embedding": func(e *engine.Engine, x []*tensor) *tensor {
		return x[0].Embedding(e.FromInts([]int64{4, 0, 4, 2}, 2, 2).T())
	},
	"dense lookups":            twoLookups(dense, dense),
	"sparse lookups":           twoLookups(sparse, sparse),
	"sparse then dense lookup": twoLookups(sparse, dense),
	"dense then sparse lookup": twoLookups(dense, sparse),
	"log softmax":              unary(func(x *tensor) *tensor { return x.MulScalar(3).LogSoftmax() }),
	"cross entropy":            func(e *engine.Engine, x []*tensor) *tensor { return x[0].CrossEntropy(e.FromInts([]int64{3, 0, 3}, 3)) },
	"slogdet":                  slogdet,
	"slogdet of one":           slogdet,

	"add in place":          binary(func(x, y *tensor) *tensor { return x.Clone().AddInPlace(y) }),
	"mul in place":          binary(func(x, y *tensor) *tensor { return x.Clone().MulInPlace(y) }),
	"relu in place":         unary(func(x *tensor) *tensor { return x.Clone().ReLUInPlace() }),
	"copy":                  statement(func(x *tensor, y []*tensor) { x.Copy(y[0]) }),
	"fill":                  statement(func(x *tensor, _ []*tensor) { x.Fill(2) }),
	"copy to a row":         statement(func(x *tensor, y []*tensor) { x.Select(0, 1).Copy(y[0]) }),
	"copy between columns":  statement(func(x *tensor, _ []*tensor) { x.Select(1, 0).Copy(x.Select(1, 2)) }),
	"mul a slice in place":  statement(func(x *tensor, y []*tensor) { x.Narrow(1, 1, 2).MulInPlace(y[0]).Discard() }),
	"relu a slice in place": statement(func(x *tensor, _ []*tensor) { x.T().Narrow(0, 1, 2).ReLUInPlace().Discard() }),
	"copy into a constant": func(e *engine.Engine, x []*tensor) *tensor {
		out := e.Let("written", e.Zeros(3, 4))
		out.Select(1, 2).Copy(x[0])
		return out
	},
	"stale view": func(e *engine.Engine, x []*tensor) *tensor {
		written := e.Let("written", x[0].Clone())
		row := written.Select(0, 1).Expand(2, 4)
		written.MulInPlace(x[1])
		return row
	},
}

// compute runs a case forward and backward, and returns all of its values and gradients.
func compute(e *engine.Engine, op operation, shapes [][]int) outcome {
	inputs := make([]*tensor, len(shapes))
	held := e.List("inputs")
	for i, shape := range shapes {
		inputs[i] = pattern(e, i, shape...).SetRequiresGrad(true)
		held.Append(inputs[i])
	}
	out := e.Let("out", op(e, inputs))
	got := outcome{Inputs: shapes, Shape: out.Shape(), Nodes: engine.NodeNames(out), Values: out.Floats()}
	out.Mul(pattern(e, 9, got.Shape...)).Sum().Backward()
	for _, input := range inputs {
		got.Gradients = append(got.Gradients, input.Grad().Dense().Floats())
	}
	return got
}

func TestOperationsMatchPyTorch(t *testing.T) {
	want := pytorch(t)
	if len(want) != len(operations)+len(optimizers) {
		t.Errorf("PyTorch has %d cases, and the engine %d", len(want), len(operations)+len(optimizers))
	}
	enginetest.OnEachDevice(t, func(t *testing.T, device trace.Device) {
		run(t, engine.Config{Device: device}, func(e *engine.Engine) {
			for _, name := range slices.Sorted(maps.Keys(operations)) {
				var got outcome
				if err := e.Try(func() { got = compute(e, operations[name], want[name].Inputs) }); err != nil {
					t.Errorf("%s: %v", name, err)
				}
				got.Values = sample(got.Values)
				for i, gradient := range got.Gradients {
					got.Gradients[i] = sample(gradient)
				}
				if diff := cmp.Diff(want[name], got, roughly); diff != "" {
					t.Errorf("%s (-PyTorch +engine):\n%s", name, diff)
				}
				if engine.DeleteAll(e); e.Stats().LiveBytes != 0 {
					t.Fatalf("%s left %d bytes live", name, e.Stats().LiveBytes)
				}
			}
		})
	})
}

func TestGradientsMatchFiniteDifferences(t *testing.T) {
	const step = 4e-3
	for name, want := range pytorch(t) {
		op := operations[name]
		// Running statistics depend on the input, but take no part in its gradient.
		if op == nil || name == "running statistics" {
			continue
		}
		run(t, engine.Config{}, func(e *engine.Engine) {
			got := compute(e, op, want.Inputs)
			weights := patternValues(9, got.Shape)
			nudged := func(input, element int, by float32) (loss float64) {
				inputs, held := []*tensor{}, e.List("inputs")
				for i, shape := range want.Inputs {
					values := patternValues(i, shape)
					if i == input {
						values[element] += by
					}
					held.Append(e.FromFloats(values, shape...))
					inputs = append(inputs, held.At(i))
				}
				for i, value := range op(e, inputs).Floats() {
					loss += float64(value) * float64(weights[i])
				}
				return loss
			}
			for input, gradient := range got.Gradients {
				most := 12
				if len(weights) > 10_000 {
					most = 2
				}
				for i := 0; i < len(gradient); i += sampleStride(len(gradient), most) {
					slope := (nudged(input, i, step) - nudged(input, i, -step)) / (2 * step)
					if !(math.Abs(slope-float64(gradient[i])) <= 0.01*(1+math.Abs(slope))) {
						t.Errorf("%s: element %d of input %d has gradient %g, but slope %g", name, i, input, gradient[i], slope)
					}
				}
			}
		})
	}
}

var optimizers = map[string]func(*engine.Engine, *engine.Module) *engine.Optimizer{
	"SGD":               func(e *engine.Engine, m *engine.Module) *engine.Optimizer { return e.SGD("optimizer", m, 0.1, 0) },
	"SGD with momentum": func(e *engine.Engine, m *engine.Module) *engine.Optimizer { return e.SGD("optimizer", m, 0.1, 0.9) },
	"Adam":              func(e *engine.Engine, m *engine.Module) *engine.Optimizer { return e.Adam("optimizer", m, 0.1) },
}

func TestOptimizersMatchPyTorch(t *testing.T) {
	want := pytorch(t)
	enginetest.OnEachDevice(t, func(t *testing.T, device trace.Device) {
		for name, newOptimizer := range optimizers {
			for kind, lookUp := range map[string]lookup{"dense": dense, "sparse": sparse} {
				if name == "Adam" && kind == "sparse" {
					continue
				}
				run(t, engine.Config{Device: device}, func(e *engine.Engine) {
					model := e.Module("model", "Embedding")
					weight := model.Parameter("weight", pattern(e, 0, 5, 3))
					optimizer := newOptimizer(e, model)
					for step := range 4 {
						if step%2 == 0 {
							optimizer.ZeroGrad()
						} else {
							optimizer.ZeroGradInPlace()
						}
						twoLookups(lookUp, lookUp)(e, []*tensor{weight}).Pow(2).Sum().Backward()
						optimizer.ClipGradNorm(1.5)
						optimizer.Step()
					}
					if diff := cmp.Diff(want[name].Values, weight.Floats(), roughly); diff != "" {
						t.Errorf("%s, %s (-PyTorch +engine):\n%s", name, kind, diff)
					}
				})
			}
		}
	})
}

func TestRandomValues(t *testing.T) {
	const count = 20_000
	var onCPU []float32
	enginetest.OnEachDevice(t, func(t *testing.T, device trace.Device) {
		run(t, engine.Config{Device: device, Seed: 1}, func(e *engine.Engine) {
			uniform, normal := e.Let("uniform", e.Uniform(1, 3, count)), e.Let("normal", e.Normal(5, 2, count))
			got := []float64{uniform.Mean().Item(), uniform.AddScalar(-2).Pow(2).Mean().Item(), normal.Mean().Item(), normal.AddScalar(-5).Pow(2).Mean().Item()}
			if diff := cmp.Diff([]float64{2, 1.0 / 3, 5, 4}, got, cmpopts.EquateApprox(0.03, 0)); diff != "" {
				t.Errorf("means and variances (-want +got):\n%s", diff)
			}
			values := sample(slices.Concat(uniform.Floats(), normal.Floats()))
			if device == trace.CPU {
				onCPU = values
			}
			if diff := cmp.Diff(onCPU, values, roughly); diff != "" {
				t.Errorf("one seed's values (-CPU +card):\n%s", diff)
			}
		})
	})
}

func TestSingularMatrix(t *testing.T) {
	enginetest.OnEachDevice(t, func(t *testing.T, device trace.Device) {
		run(t, engine.Config{Device: device}, func(e *engine.Engine) {
			sign, logAbs := e.FromFloats([]float32{0, 1, 0, 2}, 2, 2).SLogDet()
			if s, l := sign.Item(), logAbs.Item(); s != 0 || !math.IsInf(l, -1) {
				t.Errorf("got sign %g and logarithm %g, want 0 and -Inf", s, l)
			}
		})
	})
}
