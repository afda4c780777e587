package chart

import (
	"strconv"

	"gonum.org/v1/plot/text"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

const rulerHeight vg.Length = 33

// numberedSteps picks the steps whose numbers a ruler shows: round ones where it can, never overlapping.
func numberedSteps(steps []Step, toX func(float64) vg.Length, style text.Style) (picked []Step) {
	if len(steps) == 0 {
		return nil
	}
	first, last := steps[0], steps[len(steps)-1]
	room := style.Width(strconv.Itoa(last.Number)) + 14
	labels := max(1, min(12, float64((toX(last.X)-toX(first.X))/room)))
	interval := int(roundInterval(max(1, float64(last.Number-first.Number)/labels)))
	place := func(step Step) {
		if len(picked) == 0 || toX(step.X)-toX(picked[len(picked)-1].X) >= room-8 {
			picked = append(picked, step)
		}
	}
	if first.Number == 1 {
		place(first)
	}
	// A long run keeps only some of its steps, so a round one may lie between two that are known.
	for i, before := range steps[:len(steps)-1] {
		after := steps[i+1]
		for number := (before.Number/interval + 1) * interval; number <= after.Number; number += interval {
			share := float64(number-before.Number) / float64(after.Number-before.Number)
			place(Step{number, before.X + share*(after.X-before.X)})
		}
	}
	if len(picked) == 0 {
		place(last)
	}
	return picked
}

// drawRuler draws a second horizontal axis along the top of c, with a tick where each step ended.
func (t Theme) drawRuler(c draw.Canvas, steps, numbered []Step, toX func(float64) vg.Length, tick, label text.Style) {
	line := draw.LineStyle{Color: t.faint, Width: 0.5}
	y := c.Max.Y - 6
	c.StrokeLine2(line, c.Min.X, y, c.Max.X, y)
	if toX(steps[len(steps)-1].X)-toX(steps[0].X) >= 2*vg.Length(steps[len(steps)-1].Number-steps[0].Number) {
		for _, step := range steps {
			c.StrokeLine2(line, toX(step.X), y, toX(step.X), y-2)
		}
	}
	tick.XAlign, tick.YAlign = draw.XCenter, draw.YTop
	for _, step := range numbered {
		c.StrokeLine2(line, toX(step.X), y, toX(step.X), y-3.5)
		c.FillText(tick, vg.Point{X: toX(step.X), Y: y - 4}, strconv.Itoa(step.Number))
	}
	label.XAlign = draw.XCenter
	c.FillText(label, vg.Point{X: c.Center().X, Y: c.Min.Y}, "Steps completed")
}
