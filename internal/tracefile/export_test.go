package tracefile

// Checkpoints come sooner, so that a small trace has some, also while it is being compacted.
func init() { minCheckpointGap = 1 << 14 }
