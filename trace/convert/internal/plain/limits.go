package plain

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/dustin/go-humanize"
)

// Limits on one file, which docs/import.md lists.
const (
	MaxDepth  = 200      // real files nest 8 deep
	MaxString = 16 << 20 // bytes
	MaxItems  = 1 << 24  // in one list
	MaxKeys   = 4096     // in one dict that is kept; real ones have under 20
)

var (
	errCut     = errors.New("the file ends too soon: it was cut, or is still being written")
	errTooDeep = fmt.Errorf("values nest deeper than the limit of %d", MaxDepth)
	errTooWide = fmt.Errorf("a dict has more keys than the limit of %d", MaxKeys)
	errTooMany = fmt.Errorf("a list has more items than the limit of %s", humanize.Comma(MaxItems))
	errTooLong = fmt.Errorf("a string is longer than the limit of %s", humanize.IBytes(MaxString))
)

// Budget bounds the memory that one file may take. Spending never fails: loops ask Err, so that the
// overdraft is at most one step's.
type Budget struct {
	Limit int
	spent int
}

// Spend counts bytes as taken.
func (b *Budget) Spend(bytes int) { b.spent += bytes }

// Err reports whether the budget is overdrawn.
func (b *Budget) Err() error {
	if b.spent <= b.Limit {
		return nil
	}
	return b.overdrawn()
}

func (b *Budget) overdrawn() error {
	return fmt.Errorf("its contents need more than the limit of %s of memory: record a shorter stretch of the run",
		humanize.IBytes(uint64(b.Limit)))
}

// Append appends to s, and charges b for each new array in full, since the old ones keep their
// addresses. If that overdraws b, the array is not made and the items are dropped.
func Append[T any](b *Budget, s []T, items ...T) []T {
	if needed := len(s) + len(items); needed > cap(s) {
		size := max(needed, 2*cap(s))
		if b.Spend(size * int(unsafe.Sizeof(items[0]))); b.spent > b.Limit {
			return s
		}
		s = append(make([]T, 0, size), s...)
	}
	return append(s, items...)
}
