package explain

// What counts as a fault. docs/analyze.md gives these figures to users.
const (
	kib = 1 << 10
	mib = 1 << 20

	// fewestSteps is the shortest run in which growth can be told from warm-up.
	fewestSteps = 5

	// Kept tensors are a problem at this rate, or once they add up to this much. Less is taken for
	// small results that are collected on purpose. Kept graphs are a problem at any rate.
	tensorRate  = 128 * kib
	tensorTotal = 256 * mib

	// A view pins its block if it can address no more than this share of it.
	viewShare = 4
	viewRate  = 16 * kib

	// A cycle that was made once is a problem from this size, and garbage that piles up from this one.
	cycleBytes   = 1 * mib
	garbageBytes = 4 * mib

	// Memory outside tensors is a problem at this rate and total together, or at the large total alone.
	hostRate       = 256 * kib
	hostTotal      = 6 * mib
	hostLargeTotal = 256 * mib

	// Malloc's free memory wanders, so it needs more: this much and four times the tensors' peak,
	// or the large total and more than that peak.
	heapTotal = 48 * mib

	// Anything that is not a problem is worth a note from this size.
	noteBytes = 16 * mib
)
