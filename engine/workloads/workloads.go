// Package workloads holds the engine's built-in runs: five memory problems that PyTorch's users have
// reported, each with its repair, and two healthy training runs. Each has a twin in fixtures/twins.
package workloads

import (
	"context"
	"embed"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"

	"github.com/gradtrace/gradtrace/engine"
)

// sources lets a trace quote these files wherever the binary runs. This one is left out, so that it is never a site.
//
//go:embed graph_cycle.go empty_cache.go retained_loss.go embedding_oom.go cuda_context.go training.go resnet.go
var sources embed.FS

// Workload is a program for the engine.
type Workload struct {
	Name    string `json:"name"`
	Summary string `json:"summary"`
	Fix     string `json:"fixed,omitempty"` // what Options.Fixed changes; empty if nothing is wrong
	Scales  string `json:"scale"`           // what Options.Scale multiplies
	// StartsCUDA says that the workload is about CUDA's start. It needs a card, and a process in which
	// nothing has started the driver, as engine.FindDevice does.
	StartsCUDA bool `json:"needs_card"`

	configure func(*engine.Config, Options) error
	program   func(*engine.Engine, Options)
}

// Options vary a workload.
type Options struct {
	Fixed  bool      // run the repaired program
	Scale  float64   // 1 is full size
	Output io.Writer // takes a few lines about the run
}

// maxScale is far above any machine's memory, and keeps sizes from overflowing.
const maxScale = 1e6

// All returns the workloads, problems first.
func All() []Workload {
	return []Workload{
		{Name: "graph-cycle", Summary: "memory that outlives every tensor", Fix: "detaches what it copies",
			Scales: "rows", program: graphCycle},
		{Name: "empty-cache", Summary: "a peak that emptying the cache does not lower", Fix: "trains the lean ResNet-18",
			Scales: "batch", program: emptyCache},
		{Name: "retained-loss", Summary: "losses kept with their graphs", Fix: "keeps numbers",
			Scales: "steps", program: retainedLoss},
		{Name: "embedding-oom", Summary: "out of memory in the second backward pass", Fix: "uses sparse gradients",
			Scales: "table and capacity", configure: configureEmbeddingOOM, program: embeddingOOM},
		{Name: "cuda-context", Summary: "gigabytes of RAM for one integer on a card", Fix: "loads kernels lazily",
			Scales: "steps", StartsCUDA: true, configure: configureCUDAContext, program: cudaContext},
		{Name: "mlp", Summary: "healthy training of a perceptron, with Adam", Scales: "steps", program: mlp},
		{Name: "resnet18", Summary: "healthy training of ResNet-18, with SGD", Scales: "steps", program: resnet18},
	}
}

// Find returns the workload of this name.
func Find(name string) (Workload, error) {
	var names []string
	for _, w := range All() {
		if w.Name == name {
			return w, nil
		}
		names = append(names, w.Name)
	}
	return Workload{}, fmt.Errorf("unknown workload %q: choose from %s", name, strings.Join(names, ", "))
}

// Validate reports options that no workload can run with.
func (o Options) Validate() error {
	if !(o.Scale > 0 && o.Scale <= maxScale) {
		return fmt.Errorf("the scale must be above 0 and at most %.0f, not %v", maxScale, o.Scale)
	}
	return nil
}

// Run runs the workload on an engine of this configuration, to which it may add its own defaults.
func (w Workload) Run(ctx context.Context, config engine.Config, options Options) error {
	if err := options.Validate(); err != nil {
		return err
	}
	if options.Output == nil {
		options.Output = io.Discard
	}
	if w.configure != nil {
		if err := w.configure(&config, options); err != nil {
			return err
		}
	}
	config.Sources = sources
	return engine.Run(ctx, config, func(e *engine.Engine) { w.program(e, options) })
}

func (o Options) scaled(full, least int) int {
	return max(least, int(math.Round(float64(full)*o.Scale)))
}

func (o Options) printf(format string, args ...any) {
	_, _ = fmt.Fprintf(o.Output, format+"\n", args...) // a closed pipe is no reason to stop the run
}

// report marks this moment in the trace, and prints the allocator's counters.
func (o Options) report(e *engine.Engine, label string) {
	e.Mark(label)
	stats := e.Stats()
	o.printf("%s: %s live, %s reserved", label, size(stats.LiveBytes), size(stats.ReservedBytes))
}

// size keeps to MiB, and to GB for a large one, as the reports of these problems do.
func size(bytes int64) string {
	text := strconv.FormatFloat(math.Round(float64(bytes)/(1<<20)*1000)/1000, 'f', -1, 64) + " MiB"
	if bytes >= 2e9 {
		text = fmt.Sprintf("%.2f GB", float64(bytes)/1e9)
	}
	return text
}
