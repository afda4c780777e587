package engine

import (
	"slices"

	"github.com/gradtrace/gradtrace/engine/backend"
)

// Embedding looks up rows of the table t, giving the shape of indices with one more dimension.
// The table's gradient is as large as the table, however few rows were looked up.
func (t *Tensor) Embedding(indices *Tensor) *Tensor {
	return t.embedding(indices, func(gradient *Tensor) *Tensor {
		defer t.engine.begin("aten::embedding_dense_backward").end()
		return gradient.Dense()
	})
}

// SparseEmbedding is Embedding with a sparse gradient, which holds only the rows that were looked up.
func (t *Tensor) SparseEmbedding(indices *Tensor) *Tensor { return t.embedding(indices, identity) }

func (t *Tensor) embedding(indices *Tensor, finish func(sparse *Tensor) *Tensor) *Tensor {
	e := t.engine
	defer e.begin("aten::embedding", t, indices).end()
	e.expect(Float32, t)
	e.expectDims(t, 2, "a table [rows, width]")
	e.expectIndices(indices, t.shape[0])
	table := t.shape
	out := e.empty(Float32, append(slices.Clone(indices.shape), table[1])...)
	e.launch(&backend.Gather{Rows: out.address(), Table: e.packed(t).address(), Indices: e.packed(indices).address(),
		Count: indices.count(), Width: int64(table[1])})
	if n := e.record("EmbeddingBackward0", out, t); n != nil {
		saved := n.save("indices", indices)
		n.derive(func(grad *Tensor) *Tensor {
			return finish(e.newSparse(table, saved.get().Reshape(-1), grad.Reshape(-1, table[1])))
		})
	}
	return out
}

// expectIndices checks on the host, since a kernel that trusted a bad index would write anywhere.
func (e *Engine) expectIndices(indices *Tensor, limit int) {
	e.expect(Int64, indices)
	for _, index := range indices.Ints() {
		if index < 0 || index >= int64(limit) {
			e.fail("index %d is out of range for size %d", index, limit)
		}
	}
}

// sparseRows is a matrix that is zero except in some rows. A row that is given twice holds the sum.
type sparseRows struct {
	indices, values *Tensor // [n] and [n, width], both contiguous
}

func (e *Engine) newSparse(shape []int, indices, values *Tensor) *Tensor {
	t := e.newTensor(nil, Float32, packedLayout(shape))
	t.sparse = &sparseRows{indices.claim(), values.claim()}
	return t
}

// IsSparse reports whether t is the sparse gradient of a SparseEmbedding.
func (t *Tensor) IsSparse() bool { return t.sparse != nil }

// Dense returns t if it is dense, and otherwise a dense copy.
func (t *Tensor) Dense() *Tensor {
	e := t.engine
	defer e.begin("aten::to_dense", t).end()
	if t.sparse == nil {
		return t.Temporary()
	}
	out := e.Zeros(t.shape...)
	e.scatterAdd(out, t.sparse.indices, t.sparse.values, 1)
	return out
}

// scatterAdd adds alpha times rows to the rows of table that indices name. It uses nothing up.
func (e *Engine) scatterAdd(table, indices, rows *Tensor, alpha float64) {
	target := e.packed(table)
	e.launch(&backend.ScatterAdd{Alpha: alpha, Gather: backend.Gather{
		Rows: rows.address(), Table: target.address(), Indices: indices.address(), Count: indices.count(), Width: int64(table.shape[1])}})
	if target != table {
		e.copyInto(table, target)
	}
}

// joinSparse returns the sum of sparse tensors, in memory of its own, by listing all of their rows.
func joinSparse(parts ...*Tensor) *Tensor {
	e, shape := parts[0].engine, parts[0].shape
	defer e.begin("aten::cat").end()
	total := 0
	for _, part := range parts {
		total += part.sparse.indices.shape[0]
	}
	indices, values := e.hold(e.empty(Int64, total)), e.hold(e.empty(Float32, total, shape[1]))
	first := 0
	for _, part := range parts {
		rows := part.sparse.indices.shape[0]
		indices.Narrow(0, first, rows).Copy(part.sparse.indices)
		values.Narrow(0, first, rows).Copy(part.sparse.values)
		first += rows
	}
	return e.newSparse(shape, indices, values)
}

// coalesced returns a sparse t with each row given once.
func (t *Tensor) coalesced() *Tensor {
	e := t.engine
	defer e.begin("aten::coalesce").end()
	places := t.sparse.indices.Ints()
	distinct := slices.Compact(slices.Sorted(slices.Values(places)))
	for i, index := range places {
		place, _ := slices.BinarySearch(distinct, index)
		places[i] = int64(place)
	}
	values := e.Zeros(len(distinct), t.shape[1])
	e.scatterAdd(values, e.hold(e.FromInts(places, len(places))), t.sparse.values, 1)
	return e.newSparse(t.shape, e.FromInts(distinct, len(distinct)), values)
}
