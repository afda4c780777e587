package chart

import (
	"slices"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

// curves is the plot.Plotter of a panel's data.
type curves struct {
	panel Panel
	theme Theme
	steps []Step // those that get a line across the panel
}

func (cv curves) Plot(c draw.Canvas, p *plot.Plot) {
	toX, toY := p.Transforms(&c)
	grid := draw.LineStyle{Color: cv.theme.grid, Width: 0.5}
	for _, tick := range p.Y.Tick.Marker.Ticks(p.Y.Min, p.Y.Max) {
		if tick.Value > 0 {
			c.StrokeLine2(grid, c.Min.X, toY(tick.Value), c.Max.X, toY(tick.Value))
		}
	}
	for _, step := range cv.steps {
		c.StrokeLine2(grid, toX(step.X), c.Min.Y, toX(step.X), c.Max.Y)
	}

	// Memory changes in jumps, so a curve holds its value until the next point.
	stairs := func(xs []float64, ys []int64) (points []vg.Point) {
		for i, x := range xs {
			at := vg.Point{X: toX(x), Y: toY(float64(ys[i]))}
			if i > 0 {
				held := points[len(points)-1]
				if at.Y == held.Y && i < len(xs)-1 {
					continue
				}
				points = append(points, vg.Point{X: at.X, Y: held.Y})
			}
			points = append(points, at)
		}
		return points
	}

	if stack := cv.panel.Stack; stack != nil && len(stack.X) > 0 {
		// Each layer is filled from the axis up, top layer first: bands that only abut show seams.
		floor := []vg.Point{{X: toX(stack.X[len(stack.X)-1]), Y: c.Min.Y}, {X: toX(stack.X[0]), Y: c.Min.Y}}
		tops := stack.Totals()
		for _, layer := range slices.Backward(stack.Layers) {
			c.FillPolygon(cv.theme.color(layer.Color), append(stairs(stack.X, tops), floor...))
			for i, y := range layer.Y {
				tops[i] -= y
			}
		}
	}
	for _, line := range cv.panel.Lines {
		if line.Low != nil {
			lower := stairs(line.X, line.Low)
			slices.Reverse(lower)
			c.FillPolygon(cv.theme.washed(line.Color), append(stairs(line.X, line.Y), lower...))
		}
	}
	// The first line matters most, so it is drawn late, but a dashed one shows only on top.
	lines := slices.Clone(cv.panel.Lines)
	slices.Reverse(lines)
	solid := slices.DeleteFunc(slices.Clone(lines), func(l Line) bool { return l.Dashed })
	for _, line := range append(solid, slices.DeleteFunc(lines, func(l Line) bool { return !l.Dashed })...) {
		points := stairs(line.X, line.Y)
		if len(points) == 1 {
			c.DrawGlyphNoClip(draw.GlyphStyle{Color: cv.theme.color(line.Color), Radius: 1.5, Shape: draw.CircleGlyph{}}, points[0])
			continue
		}
		c.StrokeLines(cv.theme.lineStyle(line), points)
	}
}

func (t Theme) lineStyle(line Line) draw.LineStyle {
	style := draw.LineStyle{Color: t.color(line.Color), Width: 1}
	if line.Color < 0 {
		style.Width = 0.7
	}
	if line.Dashed {
		style.Dashes = []vg.Length{3.5, 2}
	}
	return style
}
