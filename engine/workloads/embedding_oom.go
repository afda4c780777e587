package workloads

import (
	"fmt"

	"github.com/gradtrace/gradtrace/engine"
)

const (
	embeddingItems = 12_879_226
	// embeddingCapacity is what the allocator could get of the reported 16 GB card.
	embeddingCapacity = 13.49 * (1 << 30)
)

// tableRows stops at a hundredth of full size. Below that, the rounding of segments would decide what fits.
func tableRows(o Options) int { return o.scaled(embeddingItems, embeddingItems/100) }

func configureEmbeddingOOM(config *engine.Config, o Options) error {
	config.OutOfPlaceSums = true
	if config.Capacity == 0 {
		config.Capacity = int64(embeddingCapacity * float64(tableRows(o)) / embeddingItems)
	}
	return nil
}

// embeddingOOM trains a sampled softmax that looks up one table twice. Each lookup's gradient is a dense
// table, and so is their sum. The first backward pass fits, since the sum becomes the gradient. The
// second needs all three beside the gradient that was kept, and there is room for only two.
func embeddingOOM(e *engine.Engine, o Options) {
	const width, batch, negatives = 64, 256, 512
	items := tableRows(o)
	model := e.Module("model", "Embedding")
	table := model.Parameter("weight", e.Uniform(-1, 1, items, width))
	optimizer := e.SGD("optimizer", model, 0.1, 0)
	lookUp := table.Embedding
	if o.Fixed {
		lookUp = table.SparseEmbedding
	}
	own := make([]int64, batch) // query i belongs with candidate i; the others are sampled
	for i := range own {
		own[i] = int64(i)
	}
	labels := e.Let("labels", e.FromInts(own, batch))

	for step := 1; step <= 6; step++ {
		optimizer.ZeroGradInPlace()
		queries := e.Let("queries", lookUp(e.RandInt(items, batch)))
		candidates := e.Let("candidates", lookUp(e.RandInt(items, batch+negatives)))
		scores := e.Let("scores", queries.MatMul(candidates.T()))
		loss := e.Let("loss", scores.CrossEntropy(labels))
		o.report(e, fmt.Sprintf("step %d, before backward", step))
		loss.Backward()
		o.report(e, fmt.Sprintf("step %d, after backward", step))
		optimizer.ClipGradNorm(5)
		optimizer.Step()
		e.EmptyCache()
		o.report(e, fmt.Sprintf("step %d, after emptying the cache", step))
	}
}
