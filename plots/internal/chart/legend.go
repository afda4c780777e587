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

// entries lists a panel's lines, its layers in the order in which they lie, then its kinds of mark.
func (t Theme) entries(panel Panel) (entries []entry) {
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

// legend is entries that have their places, measured right and down from its corner.
type legend struct {
	entries       []entry
	places        []vg.Point
	width, height vg.Length
}

// newLegend sets the entries in a column of at most the given width, or in lines that fill it.
func newLegend(entries []entry, style text.Style, room vg.Length, inLines bool) legend {
	const between = 9
	l := legend{entries: entries}
	next := room
	for i, e := range entries {
		entries[i].label = shorten(e.label, style, room-legendSymbol-legendGap)
		width := legendSymbol + legendGap + style.Width(entries[i].label)
		if !inLines || next+width > room {
			next, l.height = 0, l.height+legendRow
		}
		l.places = append(l.places, vg.Point{X: next, Y: l.height - legendRow/2})
		l.width, next = max(l.width, next+width), next+width+between
	}
	return l
}

func (l legend) draw(c draw.Canvas, corner vg.Point, style text.Style) {
	style.YAlign = draw.YCenter
	for i, e := range l.entries {
		x, y := corner.X+l.places[i].X, corner.Y-l.places[i].Y
		e.symbol(c, vg.Rectangle{Min: vg.Point{X: x, Y: y - 3.5}, Max: vg.Point{X: x + legendSymbol, Y: y + 3.5}})
		c.FillText(style, vg.Point{X: x + legendSymbol + legendGap, Y: y + 1}, e.label)
	}
}
