package chart

import (
	"bytes"
	"io"

	xfont "golang.org/x/image/font"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/vgimg"
	"gonum.org/v1/plot/vg/vgpdf"
	"gonum.org/v1/plot/vg/vgsvg"
)

// WritePNG draws the chart at dpi dots an inch.
func (c Chart) WritePNG(w io.Writer, page Page, dpi int) error {
	l := newLayout(c, page)
	canvas := vgimg.NewWith(vgimg.UseWH(l.width, l.height), vgimg.UseDPI(dpi), vgimg.UseBackgroundColor(page.Theme.background))
	l.draw(canvas)
	_, err := vgimg.PngCanvas{Canvas: canvas}.WriteTo(w)
	return err
}

// WriteSVG draws the chart with its text as text.
func (c Chart) WriteSVG(w io.Writer, page Page) error {
	l := newLayout(c, page)
	canvas := vgsvg.New(l.width, l.height)
	l.draw(canvas)
	var svg bytes.Buffer
	if _, err := canvas.WriteTo(&svg); err != nil {
		return err
	}
	// vgsvg names one font, which only Linux has. Arial and Helvetica have the same widths.
	const family = `style="font-family:Liberation Sans`
	_, err := w.Write(bytes.ReplaceAll(svg.Bytes(), []byte(family), []byte(family+",Arial,Helvetica,sans-serif")))
	return err
}

// WritePDF draws the chart on one page, with its fonts embedded.
func (c Chart) WritePDF(w io.Writer, page Page) error {
	l := newLayout(c, page)
	canvas := pdfCanvas{vgpdf.New(l.width, l.height)}
	l.draw(canvas)
	_, err := canvas.WriteTo(w)
	return err
}

// pdfCanvas mends vgpdf's text. That embeds fonts as Windows-1252 but passes UTF-8 to them,
// and can embed only one weight of a typeface.
type pdfCanvas struct{ *vgpdf.Canvas }

func (c pdfCanvas) FillString(face font.Face, at vg.Point, text string) {
	face.Font.Weight = xfont.WeightNormal
	face = font.DefaultCache.Lookup(face.Font, face.Font.Size)
	encoded, _ := encoding.ReplaceUnsupported(charmap.Windows1252.NewEncoder()).String(text) // it replaces, never fails
	c.Canvas.FillString(face, at, encoded)
}
