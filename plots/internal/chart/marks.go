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
	symbolStrip vg.Length = 8 // between the data and the first lane
	flagGap     vg.Length = 3 // between a pole and its label
)

// flag is a label that has found room.
type flag struct {
	mark        Mark
	lane        int
	pole        vg.Length
	left, right vg.Length
}

// placeFlags gives each label the lowest lane where neither it nor its pole meets an earlier one.
// A label with no room is left out; its symbol remains.
func placeFlags(marks []Mark, toX func(float64) vg.Length, left, right vg.Length, style text.Style) (flags []flag) {
	fits := func(f flag) bool {
		return f.left >= left && f.right <= right && !slices.ContainsFunc(flags, f.meets)
	}
	for _, kind := range markKinds {
		for _, mark := range marks {
			if mark.Kind != kind || mark.Label == "" {
				continue
			}
			mark.Label = shorten(mark.Label, style, (right-left)/2-flagGap)
			pole, width := toX(mark.X), style.Width(mark.Label)+flagGap
			for try := range 2 * mostLanes {
				f := flag{mark: mark, lane: try / 2, pole: pole, left: pole, right: pole + width}
				if try%2 == 1 {
					f.left, f.right = pole-width, pole
				}
				if fits(f) {
					flags = append(flags, f)
					break
				}
			}
		}
	}
	return flags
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
		OutOfMemory: heavyCross{}, Peak: draw.RingGlyph{}, Finding: draw.PyramidGlyph{},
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
	for _, mark := range marks {
		at := vg.Point{X: toX(mark.X), Y: data.Max.Y + symbolStrip/2}
		if mark.Kind == Peak {
			at.Y = toY(float64(mark.Y))
		}
		data.DrawGlyphNoClip(t.glyph(mark.Kind), at)
	}
}
