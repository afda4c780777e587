package chart

import (
	"slices"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/text"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

// Page says how large a chart is drawn, and in which colours.
type Page struct {
	Width       vg.Length
	PanelHeight vg.Length // of a data area; it grows where a legend needs more
	Theme       Theme
}

const (
	margin      vg.Length = 10
	titleHeight vg.Length = 20
	headHeight  vg.Length = 14 // a panel's title
	panelGap    vg.Length = 8
	axesLeft    vg.Length = 42 // room for any byte axis, so that data areas line up
	legendLeft  vg.Length = 14
	// On a narrower page, such as one column of a paper, legends go above their panels.
	narrowPage = 5.5 * vg.Inch
)

// layout is a chart measured for a page. Its height follows from its content.
type layout struct {
	Chart
	theme                    Theme
	width, height            vg.Length
	left, right              vg.Length // of every data area
	from, to                 float64
	numbered                 []Step
	rows                     []row
	small, label, head, lead text.Style
}

// row is one panel's place, measured down from the top of the page.
type row struct {
	axes                      *plot.Plot
	legend                    legend
	legendCorner              vg.Point
	flags                     []flag
	head, dataTop, dataBottom vg.Length
}

func (l *layout) toX(x float64) vg.Length {
	return l.left + (l.right-l.left)*vg.Length((x-l.from)/(l.to-l.from))
}

func newLayout(c Chart, page Page) *layout {
	theme := page.Theme
	l := &layout{
		theme: theme, width: page.Width, left: margin + axesLeft, rows: make([]row, len(c.Panels)),
		small: textStyle(8, theme.ink), label: textStyle(9, theme.ink),
		head: bold(textStyle(9.5, theme.ink)), lead: bold(textStyle(11.5, theme.ink)),
	}
	narrow := page.Width < narrowPage
	l.right = page.Width - margin - legendLeft // a tick's label may reach beyond the data
	for i, panel := range c.Panels {
		if narrow {
			l.rows[i].legend = newLegend(theme.entries(panel), l.small, page.Width-margin-l.left, true)
		} else {
			l.rows[i].legend = newLegend(theme.entries(panel), l.small, page.Width*0.3, false)
			l.right = min(l.right, page.Width-margin-legendLeft-l.rows[i].legend.width)
		}
	}
	l.from, l.to = c.extent()
	l.Chart = c.Reduce(int(l.right - l.left))
	l.Steps = slices.DeleteFunc(slices.Clone(c.Steps), func(s Step) bool { return c.ByStep || s.X < l.from || s.X > l.to })
	l.numbered = numberedSteps(l.Steps, l.toX, l.small)

	y := margin
	if c.Title != "" {
		y += titleHeight
	}
	for i, panel := range l.Panels {
		r := &l.rows[i]
		r.axes = l.newAxes(panel, i == len(l.Panels)-1)
		r.flags = placeFlags(panel.Marks, l.toX, l.left, l.right, l.small)
		r.head = y
		r.dataTop = y + headHeight + vg.Length(lanesOf(r.flags))*laneHeight
		if len(panel.Marks) > 0 {
			r.dataTop += symbolStrip
		}
		if narrow {
			r.legendCorner = vg.Point{X: l.left, Y: y + headHeight}
			r.dataTop += r.legend.height + legendGap
			r.dataBottom = r.dataTop + page.PanelHeight
		} else {
			r.legendCorner = vg.Point{X: l.right + legendLeft, Y: r.dataTop}
			r.dataBottom = r.dataTop + max(page.PanelHeight, r.legend.height)
		}
		y = r.dataBottom + insets(r.axes).Min.Y + panelGap
	}
	y -= panelGap
	if len(l.Steps) > 0 {
		y += rulerHeight
	}
	l.height = y + margin
	return l
}

func (l *layout) newAxes(panel Panel, last bool) *plot.Plot {
	p := plot.New()
	p.BackgroundColor = nil
	for _, axis := range []*plot.Axis{&p.X, &p.Y} {
		axis.Color, axis.Width, axis.Padding = l.theme.faint, 0.5, 0
		axis.Tick.Color, axis.Tick.Length = l.theme.faint, 3.5
		axis.Tick.Label.Font, axis.Tick.Label.Color = l.small.Font, l.small.Color
		axis.Label.TextStyle.Font, axis.Label.TextStyle.Color = l.label.Font, l.label.Color
		axis.Label.Padding = 2
	}
	byteAxis(&p.Y, max(panel.Highest(), panel.Ceiling))
	p.X.Min, p.X.Max = l.from, l.to
	label, marks := l.progressAxis(l.from, l.to, max(2, int((l.right-l.left)/45)))
	p.X.Tick.Marker = marks
	if last {
		p.X.Label.Text = label
	}
	p.Add(curves{panel, l.theme, l.numbered})
	return p
}

// insets returns the room that a plot's axes take beside its data: left and below in Min, right and above in Max.
func insets(p *plot.Plot) vg.Rectangle {
	return insetsWithin(p, draw.Canvas{Rectangle: vg.Rectangle{Max: vg.Point{X: 500, Y: 200}}})
}

func insetsWithin(p *plot.Plot, outer draw.Canvas) vg.Rectangle {
	data := p.DataCanvas(outer)
	return vg.Rectangle{Min: data.Min.Sub(outer.Min), Max: outer.Max.Sub(data.Max)}
}

// around returns the canvas in which p puts its data exactly on the given one. The room that
// tick labels take at the edges depends a little on the size, so it is found by iteration.
func around(p *plot.Plot, data draw.Canvas) draw.Canvas {
	outer := data
	for range 4 {
		room := insetsWithin(p, outer)
		outer = draw.Crop(data, -room.Min.X, room.Max.X, -room.Min.Y, room.Max.Y)
	}
	return outer
}

func (l *layout) draw(canvas vg.Canvas) {
	// box takes distances down from the top, as the layout measures them.
	box := func(left, right, top, bottom vg.Length) draw.Canvas {
		return draw.Canvas{Canvas: canvas, Rectangle: vg.Rectangle{
			Min: vg.Point{X: left, Y: l.height - bottom}, Max: vg.Point{X: right, Y: l.height - top},
		}}
	}
	page := box(-margin, l.width+margin, -margin, l.height+margin) // an image is rounded up to whole pixels
	page.SetColor(l.theme.background)
	page.Fill(page.Path())
	heading := func(style text.Style, top vg.Length, title string) {
		style.YAlign = draw.YTop
		page.FillText(style, vg.Point{X: l.left, Y: l.height - top}, shorten(title, style, l.width-margin-l.left))
	}
	heading(l.lead, margin, l.Title)
	for i, r := range l.rows {
		heading(l.head, r.head, l.Panels[i].Title)
		data := box(l.left, l.right, r.dataTop, r.dataBottom)
		r.axes.Draw(around(r.axes, data))
		_, toY := r.axes.Transforms(&data)
		l.theme.drawMarks(data, l.Panels[i].Marks, r.flags, l.toX, toY, l.small)
		r.legend.draw(page, vg.Point{X: r.legendCorner.X, Y: l.height - r.legendCorner.Y}, l.small)
	}
	if len(l.Steps) > 0 {
		bottom := l.height - margin
		l.theme.drawRuler(box(l.left, l.right, bottom-rulerHeight, bottom), l.Steps, l.numbered, l.toX, l.small, l.label)
	}
}
