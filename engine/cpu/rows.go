package cpu

import (
	"math"
	"slices"

	"github.com/gradtrace/gradtrace/engine/backend"
)

// reduce adds in float64, and gives each sum to one core, so that results do not depend on the cores.
func reduce(k *backend.Reduce) {
	in, out := floats(k.In, k.Outer*k.Length*k.Inner), floats(k.Out, k.Outer*k.Inner)
	term := func(x float32) float64 {
		if k.Squares != 0 {
			return float64(x) * float64(x)
		}
		return float64(x)
	}
	if k.Inner == 1 {
		each(k.Outer, k.Length, func(outer int64) {
			var sum float64
			for _, x := range row(in, outer, k.Length) {
				sum += term(x)
			}
			out[outer] = float32(sum * k.Scale)
		})
		return
	}
	parallel(k.Outer*k.Inner, k.Length, func(from, to int64) {
		for from < to {
			var run [runLength]float64
			outer, inner := from/k.Inner, from%k.Inner
			sums := run[:min(runLength, to-from, k.Inner-inner)]
			for l := range k.Length {
				for i, x := range row(in, outer*k.Length+l, k.Inner)[inner:][:len(sums)] {
					sums[i] += term(x)
				}
			}
			for _, sum := range sums {
				out[from] = float32(sum * k.Scale)
				from++
			}
		}
	})
}

func tableRow(k *backend.Gather, i int64) []float32 {
	index := at[int64](k.Indices, k.Count)[i]
	return row(floats(k.Table, (index+1)*k.Width), index, k.Width)
}

func gather(k *backend.Gather) {
	rows := floats(k.Rows, k.Count*k.Width)
	each(k.Count, k.Width, func(i int64) { copy(row(rows, i, k.Width), tableRow(k, i)) })
}

// scatterAdd splits by column, since an index may repeat.
func scatterAdd(k *backend.ScatterAdd) {
	rows, alpha := floats(k.Rows, k.Count*k.Width), float32(k.Alpha)
	parallel(k.Width, k.Count, func(from, to int64) {
		for i := range k.Count {
			target := tableRow(&k.Gather, i)[from:to]
			for j, x := range row(rows, i, k.Width)[from:to] {
				target[j] += alpha * x
			}
		}
	})
}

func logSoftmax(k *backend.LogSoftmax) {
	in, out := floats(k.In, k.Rows*k.Columns), floats(k.Out, k.Rows*k.Columns)
	each(k.Rows, 8*k.Columns, func(r int64) {
		scores := row(in, r, k.Columns)
		top := slices.Max(scores)
		var sum float64
		for _, x := range scores {
			sum += math.Exp(float64(x - top))
		}
		logSum := float32(math.Log(sum))
		for i, x := range scores {
			out[r*k.Columns+int64(i)] = x - top - logSum
		}
	})
}

func nll(k *backend.NLL) {
	scores := floats(k.Scores, k.Rows*k.Columns)
	var sum float64
	for r, target := range at[int64](k.Targets, k.Rows) {
		sum -= float64(scores[int64(r)*k.Columns+target])
	}
	floats(k.Loss, 1)[0] = float32(sum / float64(k.Rows))
}

func nllGrad(k *backend.NLLGrad) {
	scores := floats(k.Scores, k.Rows*k.Columns)
	clear(scores)
	for r, target := range at[int64](k.Targets, k.Rows) {
		scores[int64(r)*k.Columns+target] = -floats(k.Loss, 1)[0]
	}
}
