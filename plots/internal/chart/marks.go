package chart

import (
	"image/color"
	"slices"

	"gonum.org/v1/plot/text"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

// Labels fly like flags in lanes above a panel, so none covers the data.
const (
	mostLanes             = 3
	laneHeight  vg.Length = 11
	symbolStrip vg.Length = 9 // between the data and the first lane
	flagGap     vg.Length = 3 // between a pole and its label
)

// flag is a label that has found room.
type flag struct {
	mark        Mark
	lane        int
	pole        vg.Length
	left, right vg.Length
}

// placeFlags finds room for the labels, the most telling first, so that no text meets another or a
// pole. To fit one of the first few it may move those before it. A label with no room is left
// out; its symbol remains.
func placeFlags(marks []Mark, toX func(float64) vg.Length, left, right vg.Length, style text.Style) (flags []flag) {
	const mostRearranged = 4
	var choices [][]flag // for each of flags, the places that it could have
	for _, kind := range markKinds {
		for _, mark := range marks {
			if mark.Kind != kind || mark.Label == "" {
				continue
			}
			mark.Label = shorten(mark.Label, style, max(toX(mark.X)-left, right-toX(mark.X))*0.99-flagGap)
			pole, width := toX(mark.X), style.Width(mark.Label)+flagGap
			var places []flag
			for lane := range mostLanes {
				places = append(places, flag{mark, lane, pole, pole, pole + width}, flag{mark, lane, pole, pole - width, pole})
			}
			places = slices.DeleteFunc(places, func(f flag) bool { return f.left < left || f.right > right })
			arranged := arrange(flags, [][]flag{places})
			if arranged == nil && len(flags) < mostRearranged {
				arranged = arrange(nil, append(choices, places))
			}
			if arranged != nil {
				flags, choices = arranged, append(choices, places)
			}
		}
	}
	return flags
}

// arrange adds to the placed flags one of each list of choices, or returns nil if that cannot be done.
func arrange(placed []flag, choices [][]flag) []flag {
	if len(choices) == 0 {
		return placed
	}
	for _, f := range choices[0] {
		if !slices.ContainsFunc(placed, f.meets) {
			if all := arrange(append(slices.Clip(placed), f), choices[1:]); all != nil {
				return all
			}
		}
	}
	return nil
}

func (f flag) meets(other flag) bool {
	if f.lane == other.lane {
		return f.left < other.right+2*flagGap && other.left < f.right+2*flagGap
	}
	if f.lane < other.lane {
		f, other = other, f
	}
	// The higher flag's pole may share the lower one's, but not cross its text.
	return f.pole > other.left+1 && f.pole < other.right-1
}

func lanesOf(flags []flag) (lanes int) {
	for _, f := range flags {
		lanes = max(lanes, f.lane+1)
	}
	return lanes
}

func (t Theme) markColor(kind MarkKind) color.NRGBA {
	switch kind {
	case OutOfMemory, Finding:
		return t.alarm
	case Peak:
		return t.ink
	default:
		return t.faint
	}
}

func (t Theme) glyph(kind MarkKind) draw.GlyphStyle {
	shapes := map[MarkKind]draw.GlyphDrawer{
		OutOfMemory: heavyCross{}, Peak: draw.RingGlyph{}, Finding: pointer{},
		Gap: draw.SquareGlyph{}, Note: draw.PlusGlyph{}, EmptyCache: draw.TriangleGlyph{},
	}
	return draw.GlyphStyle{Color: t.markColor(kind), Radius: 2.8, Shape: shapes[kind]}
}

// heavyCross is draw.CrossGlyph with a stroke that catches the eye.
type heavyCross struct{}

func (heavyCross) DrawGlyph(c *draw.Canvas, style draw.GlyphStyle, at vg.Point) {
	line, r := draw.LineStyle{Color: style.Color, Width: 1.4}, style.Radius
	c.StrokeLine2(line, at.X-r, at.Y-r, at.X+r, at.Y+r)
	c.StrokeLine2(line, at.X-r, at.Y+r, at.X+r, at.Y-r)
}

// pointer is a filled triangle that points down, at the data.
type pointer struct{}

func (pointer) DrawGlyph(c *draw.Canvas, style draw.GlyphStyle, at vg.Point) {
	r := style.Radius
	c.FillPolygon(style.Color, []vg.Point{{X: at.X - r, Y: at.Y + r}, {X: at.X + r, Y: at.Y + r}, {X: at.X, Y: at.Y - r}})
}

// drawMarks draws symbols and flags above the data area, and a peak's ring on its curve.
func (t Theme) drawMarks(data draw.Canvas, marks []Mark, flags []flag, toX, toY func(float64) vg.Length, style text.Style) {
	for _, f := range flags {
		ink := t.markColor(f.mark.Kind)
		base := data.Max.Y + symbolStrip + vg.Length(f.lane)*laneHeight
		foot := data.Min.Y
		if f.mark.Kind == Peak {
			foot = toY(float64(f.mark.Y)) + t.glyph(Peak).Radius
		}
		data.StrokeLine2(draw.LineStyle{Color: ink, Width: 0.5, Dashes: []vg.Length{1.5, 1.5}}, f.pole, foot, f.pole, base+laneHeight-2)
		style.Color = ink
		at := vg.Point{X: f.left, Y: base}
		if f.left == f.pole {
			at.X += flagGap
		}
		data.FillText(style, at, f.mark.Label)
	}
	drawn := map[MarkKind]vg.Length{}
	for _, mark := range marks {
		at := vg.Point{X: toX(mark.X), Y: data.Max.Y + symbolStrip/2 - 1}
		if mark.Kind == Peak {
			at.Y = toY(float64(mark.Y))
		}
		// Symbols of one kind that would touch are drawn as one.
		glyph := t.glyph(mark.Kind)
		if last, seen := drawn[mark.Kind]; !seen || max(at.X-last, last-at.X) > 2*glyph.Radius {
			drawn[mark.Kind] = at.X
			data.DrawGlyphNoClip(glyph, at)
		}
	}
}
