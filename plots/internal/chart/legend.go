package chart

import (
	"slices"

	"gonum.org/v1/plot/text"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

const (
	legendRow    vg.Length = 11.5
	legendSymbol vg.Length = 13
	legendGap    vg.Length = 4
)

// entry is one row of a legend. symbol draws in the box that it is given.
type entry struct {
	label  string
	symbol func(c draw.Canvas, box vg.Rectangle)
}

// legend lists a panel's lines, its layers in the order in which they lie, then its kinds of mark.
func (t Theme) legend(panel Panel) (entries []entry) {
	middle := func(box vg.Rectangle) vg.Point { return box.Min.Add(box.Max).Scale(0.5) }
	for _, line := range panel.Lines {
		if line.Label == "" {
			continue
		}
		entries = append(entries, entry{line.Label, func(c draw.Canvas, box vg.Rectangle) {
			style := t.lineStyle(line)
			style.Width *= 1.5
			c.StrokeLine2(style, box.Min.X, middle(box).Y, box.Max.X, middle(box).Y)
		}})
	}
	if panel.Stack != nil {
		for _, layer := range slices.Backward(panel.Stack.Layers) {
			entries = append(entries, entry{layer.Label, func(c draw.Canvas, box vg.Rectangle) {
				c.SetColor(t.color(layer.Color))
				c.Fill(box.Path())
			}})
		}
	}
	for _, kind := range markKinds {
		if slices.ContainsFunc(panel.Marks, func(m Mark) bool { return m.Kind == kind }) {
			entries = append(entries, entry{string(kind), func(c draw.Canvas, box vg.Rectangle) {
				c.DrawGlyphNoClip(t.glyph(kind), middle(box))
			}})
		}
	}
	return entries
}

func legendWidth(entries []entry, style text.Style, most vg.Length) (width vg.Length) {
	for _, e := range entries {
		width = max(width, legendSymbol+legendGap+style.Width(shorten(e.label, style, most-legendSymbol-legendGap)))
	}
	return width
}

// drawLegend draws downwards from the top left corner of c.
func drawLegend(c draw.Canvas, entries []entry, style text.Style) {
	style.YAlign = draw.YCenter
	textX := c.Min.X + legendSymbol + legendGap
	for i, e := range entries {
		y := c.Max.Y - (vg.Length(i)+0.5)*legendRow
		e.symbol(c, vg.Rectangle{Min: vg.Point{X: c.Min.X, Y: y - 3.5}, Max: vg.Point{X: c.Min.X + legendSymbol, Y: y + 3.5}})
		c.FillText(style, vg.Point{X: textX, Y: y + 1}, shorten(e.label, style, c.Max.X-textX+0.01))
	}
}
