package trace

import (
	"hash/crc32"
	"math/bits"
)

// A seal is the sum of its rows' digests. A sum does not depend on where batches begin, so they can
// be digested in parallel; order is still covered, since each digest starts from the row's Seq.

// digest condenses a row. Time is in microseconds, and labels joins the checksums of the row's
// kind and device as the file spells them. Each round is a bijection, so a change to any one word
// always changes the result.
func digest(e *Event, micros int64, labels uint64, text uint32) uint64 {
	h := mix(0, e.Seq)
	h = mix(h, uint64(micros))
	h = mix(h, labels)
	h = mix(h, join(uint32(e.Process), e.Step))
	h = mix(h, e.ID)
	h = mix(h, e.Ref)
	h = mix(h, uint64(e.Bytes))
	h = mix(h, uint64(e.Requested))
	h = mix(h, join(uint32(e.Stack), uint32(e.Name)))
	h = mix(h, join(e.Stream, uint32(e.Flags)))
	return mix(mix(h, uint64(text)), 0)
}

func mix(h, word uint64) uint64 { return bits.RotateLeft64((h^word)*0x9e3779b97f4a7c15, 29) }

func join(low, high uint32) uint64 { return uint64(low) | uint64(high)<<32 }

func checksum(text []byte) uint32 { return crc32.ChecksumIEEE(text) }
