package trace

import (
	"context"

	"golang.org/x/sync/semaphore"

	"github.com/gradtrace/gradtrace/trace/internal/arrowio"
)

// readAhead is how many chunks are decoded ahead of the one in use. Decoding costs a few times what
// replaying does, so more would only push the chunks out of the cache.
const readAhead = 4

// pipeline reads batches on one goroutine, decodes each chunk on another, and delivers them in order.
type pipeline struct {
	scan    *scanner
	ordered chan *chunk
	spare   chan *chunk
	memory  *semaphore.Weighted // bytes in flight; the largest batch, stored and decoded, takes it all
	cancel  context.CancelFunc
}

func startPipeline(scan *scanner, spare chan *chunk) *pipeline {
	ctx, cancel := context.WithCancel(context.Background())
	p := &pipeline{scan: scan, ordered: make(chan *chunk, readAhead), spare: spare, memory: semaphore.NewWeighted(2 * arrowio.MaxBatch), cancel: cancel}
	go p.feed(ctx)
	return p
}

// feed ends with a chunk that holds the scanner's error, which may be io.EOF.
func (p *pipeline) feed(ctx context.Context) {
	defer close(p.ordered)
	for {
		b, err := p.scan.nextBatch(func(rows int) bool { return rows > 0 })
		if err != nil {
			p.send(ctx, &chunk{err: err, position: p.scan.position()})
			return
		}
		if p.memory.Acquire(ctx, int64(b.size)) != nil {
			return
		}
		for from, rows := 0, b.Rows; from < rows; from += batchRows {
			c := p.newChunk()
			c.batch, c.from, c.to, c.position = b, from, min(from+batchRows, rows), p.scan.position()
			go func() {
				c.decode()
				c.decoded <- struct{}{}
			}()
			if !p.send(ctx, c) {
				return
			}
		}
	}
}

func (p *pipeline) newChunk() *chunk {
	select {
	case c := <-p.spare:
		return c
	default:
		return &chunk{decoded: make(chan struct{}, 1)}
	}
}

func (p *pipeline) send(ctx context.Context, c *chunk) bool {
	select {
	case p.ordered <- c:
		return true
	case <-ctx.Done():
		return false
	}
}

// next returns the next chunk, decoded. It must not be called after one with an error.
func (p *pipeline) next() *chunk {
	c := <-p.ordered
	if c.batch == nil {
		return c
	}
	<-c.decoded
	if b := c.batch; c.to == b.Rows {
		size := b.size
		if size <= maxSealedText { // a rewritten trace's huge batches are not worth keeping
			p.scan.recycle(b)
		}
		p.memory.Release(int64(size))
	}
	c.batch = nil
	return c
}

// recycle lets a later chunk use c's memory.
func (p *pipeline) recycle(c *chunk) {
	select {
	case p.spare <- c:
	default:
	}
}
