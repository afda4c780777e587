package cpu

import (
	"math"

	"github.com/gradtrace/gradtrace/engine/backend"
)

// eachLine pairs the lines of Columns with the image lines that they come from, for one plane at a
// time. Element x of columns belongs with element x·Stride of pixels; padding is left out of both.
func eachLine(k *backend.Unfold, visit func(columns, pixels []float32)) {
	plane, outPlane := k.Height*k.Width, k.OutHeight*k.OutWidth
	images := floats(k.Images, k.Batch*k.Channels*plane)
	columns := floats(k.Columns, k.Channels*k.Size*k.Size*k.Batch*outPlane)
	each(k.Channels, k.Batch*k.Size*k.Size*outPlane, func(channel int64) {
		for dy := range k.Size {
			firstY, endY := inside(&k.Window, dy, k.Height, k.OutHeight)
			for dx := range k.Size {
				firstX, endX := inside(&k.Window, dx, k.Width, k.OutWidth)
				if firstX >= endX {
					continue
				}
				for image := range k.Batch {
					from := row(images, image*k.Channels+channel, plane)
					to := row(columns, ((channel*k.Size+dy)*k.Size+dx)*k.Batch+image, outPlane)
					for y := firstY; y < endY; y++ {
						visit(row(to, y, k.OutWidth)[firstX:endX], from[(y*k.Stride+dy-k.Padding)*k.Width+firstX*k.Stride+dx-k.Padding:])
					}
				}
			}
		}
	})
}

// inside returns the range of window positions at which the window's element at offset is not padding.
func inside(w *backend.Window, offset, size, positions int64) (first, end int64) {
	first = (max(0, w.Padding-offset) + w.Stride - 1) / w.Stride
	end = (max(0, size+w.Padding-offset) + w.Stride - 1) / w.Stride
	return first, min(end, positions)
}

func unfold(k *backend.Unfold) {
	if k.Padding > 0 {
		clear(floats(k.Columns, k.Channels*k.Size*k.Size*k.Batch*k.OutHeight*k.OutWidth))
	}
	eachLine(k, func(columns, pixels []float32) { copyStrided(columns, 1, pixels, k.Stride, int64(len(columns))) })
}

func fold(k *backend.Fold) {
	clear(floats(k.Images, k.Batch*k.Channels*k.Height*k.Width))
	eachLine((*backend.Unfold)(k), func(columns, pixels []float32) {
		for x, value := range columns {
			pixels[int64(x)*k.Stride] += value
		}
	})
}

func eachPlane(k *backend.MaxPool, visit func(pooled []float32, indices []int64, pixels []float32)) {
	planes, plane, outPlane := k.Batch*k.Channels, k.Height*k.Width, k.OutHeight*k.OutWidth
	each(planes, plane, func(p int64) {
		visit(row(floats(k.Pooled, planes*outPlane), p, outPlane), row(at[int64](k.Indices, planes*outPlane), p, outPlane),
			row(floats(k.Images, planes*plane), p, plane))
	})
}

func maxPool(k *backend.MaxPool) {
	eachPlane(k, func(pooled []float32, indices []int64, pixels []float32) {
		for i := range int64(len(pooled)) {
			top, left := i/k.OutWidth*k.Stride-k.Padding, i%k.OutWidth*k.Stride-k.Padding
			best := max(top, 0)*k.Width + max(left, 0)
			for y := max(top, 0); y < min(top+k.Size, k.Height); y++ {
				for x := max(left, 0); x < min(left+k.Size, k.Width); x++ {
					if value := pixels[y*k.Width+x]; value > pixels[best] || math.IsNaN(float64(value)) {
						best = y*k.Width + x
					}
				}
			}
			pooled[i], indices[i] = pixels[best], best
		}
	})
}

func maxPoolGrad(k *backend.MaxPoolGrad) {
	eachPlane((*backend.MaxPool)(k), func(pooled []float32, indices []int64, pixels []float32) {
		clear(pixels)
		for i, index := range indices {
			pixels[index] += pooled[i]
		}
	})
}
