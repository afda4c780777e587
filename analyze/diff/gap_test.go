package diff

import (
	"math/rand/v2"
	"testing"
)

func TestJudge(t *testing.T) {
	const mib = 1 << 20
	allowed := tolerance{level: 32 * mib, growth: 8 * mib, rate: 0.6}
	flat := func(int64) int64 { return 0 }
	for name, test := range map[string]struct {
		a, b            func(step int64) int64
		noise           int64
		differs, widens bool
		partsAt         uint32
	}{
		"noise alone":       {a: flat, b: flat, noise: 40 * mib},
		"both leak alike":   {a: func(s int64) int64 { return s * mib }, b: func(s int64) int64 { return s * mib * 13 / 10 }, noise: mib},
		"one pass of tests": {a: flat, b: func(s int64) int64 { return 900 * mib * (1 - min(1, abs(s-55))) }},
		"one small step up": {a: flat, b: func(s int64) int64 { return 20 * mib * min(1, s/45) }},
		"a large step up":   {a: flat, b: func(s int64) int64 { return 90 * mib * min(1, s/12) }, differs: true, partsAt: 12},
		"a leak that begins late": {
			a: flat, b: func(s int64) int64 { return max(0, s-19) * mib }, differs: true, widens: true, partsAt: 20,
		},
		"a leak from a lower start": {
			a: func(int64) int64 { return 50 * mib }, b: func(s int64) int64 { return s * mib }, differs: true, widens: true, partsAt: 2,
		},
		"a leak under noise": {a: func(s int64) int64 { return s * mib }, b: flat, noise: 4 * mib, differs: true, widens: true},
	} {
		t.Run(name, func(t *testing.T) {
			for seed := range uint64(50) {
				random := rand.New(rand.NewPCG(seed, 0))
				var c curves
				for step := int64(1); step <= 60; step++ {
					c.steps = append(c.steps, uint32(step))
					c.a, c.b = append(c.a, test.a(step)+random.Int64N(test.noise+1)), append(c.b, test.b(step)+random.Int64N(test.noise+1))
				}
				differs, widens, partsAt := c.judge(allowed)
				if differs != test.differs || widens != test.widens || test.noise == 0 && partsAt != test.partsAt {
					t.Fatalf("seed %d: differs %v, widens %v, from step %d", seed, differs, widens, partsAt)
				}
			}
		})
	}
}
