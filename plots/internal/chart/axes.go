package chart

import (
	"math"
	"strconv"

	"gonum.org/v1/plot"
)

type unit struct {
	name string
	size float64
}

var (
	byteUnits = []unit{{"bytes", 1}, {"KiB", 1 << 10}, {"MiB", 1 << 20}, {"GiB", 1 << 30}, {"TiB", 1 << 40}, {"PiB", 1 << 50}}
	timeUnits = []unit{{"µs", 1e-6}, {"ms", 1e-3}, {"s", 1}, {"min", 60}, {"h", 3600}, {"days", 86400}}
)

// unitFor returns the largest unit of which value holds at least so many.
func unitFor(units []unit, value, atLeast float64) unit {
	chosen := units[0]
	for _, u := range units {
		if value >= atLeast*u.size {
			chosen = u
		}
	}
	return chosen
}

// roundInterval returns the least of 1, 2, 5, 10, 20, ... (at any power of ten) that is at least span.
func roundInterval(span float64) float64 {
	power := math.Pow(10, math.Floor(math.Log10(span)))
	for _, factor := range []float64{1, 2, 5} {
		if factor*power >= span {
			return factor * power
		}
	}
	return 10 * power
}

// ticks returns up to most+1 ticks between from and to, at numbers that are round in the unit.
func ticks(from, to float64, in unit, most int, whole bool) plot.ConstantTicks {
	interval := roundInterval((to - from) / in.size / float64(most))
	if whole {
		interval = max(interval, 1)
	}
	decimals := max(0, int(-math.Floor(math.Log10(interval))))
	var marks plot.ConstantTicks
	first := math.Ceil(from / in.size / interval)
	for i := range most + 1 {
		number := (first + float64(i)) * interval
		if number*in.size > to {
			break
		}
		marks = append(marks, plot.Tick{Value: number * in.size, Label: strconv.FormatFloat(number, 'f', decimals, 64)})
	}
	return marks
}

// byteAxis runs from zero, since areas and ratios mislead otherwise, to just above top.
func byteAxis(axis *plot.Axis, top int64) {
	axis.Min, axis.Max = 0, max(float64(top)*1.06, 1)
	in := unitFor(byteUnits, axis.Max, 2)
	axis.Label.Text = "Memory (" + in.name + ")"
	axis.Tick.Marker = ticks(axis.Min, axis.Max, in, 6, in.size == 1)
}

// progressAxis returns the label and ticks of the horizontal axis.
func (c Chart) progressAxis(from, to float64, most int) (string, plot.ConstantTicks) {
	if c.ByStep {
		return "Step", ticks(from, to, unit{size: 1}, most, true)
	}
	in := unitFor(timeUnits, to, 3)
	if to >= 0.5 && to < 300 {
		in = unit{"s", 1}
	}
	return "Time (" + in.name + ")", ticks(from, to, in, most, false)
}
