package cpu

import (
	"math"

	"github.com/gradtrace/gradtrace/engine/backend"
)

// plane returns one channel of one image, in an array shaped as the input.
func plane(k *backend.Norm, address uint64, image, channel int64) []float32 {
	return row(floats(address, k.Batch*k.Channels*k.Plane), image*k.Channels+channel, k.Plane)
}

func ofChannel(address uint64, channel int64) *float32 { return &floats(address, channel+1)[channel] }

func statistics(k *backend.Norm, channel int64) (mean, invStd float32) {
	if k.Training != 0 {
		return *ofChannel(k.Mean, channel), *ofChannel(k.InvStd, channel)
	}
	return *ofChannel(k.RunningMean, channel), float32(1 / math.Sqrt(float64(*ofChannel(k.RunningVar, channel))+k.Epsilon))
}

func measure(k *backend.BatchNorm, channel int64) {
	count := float64(k.Batch * k.Plane)
	var sum, squares float64
	for image := range k.Batch {
		for _, x := range plane(&k.Norm, k.In, image, channel) {
			sum += float64(x)
		}
	}
	mean := sum / count
	for image := range k.Batch {
		for _, x := range plane(&k.Norm, k.In, image, channel) {
			squares += (float64(x) - mean) * (float64(x) - mean)
		}
	}
	*ofChannel(k.Mean, channel) = float32(mean)
	*ofChannel(k.InvStd, channel) = float32(1 / math.Sqrt(squares/count+k.Epsilon))
	runningMean, runningVar := ofChannel(k.RunningMean, channel), ofChannel(k.RunningVar, channel)
	*runningMean += float32(k.Momentum * (mean - float64(*runningMean)))
	*runningVar += float32(k.Momentum * (squares/(count-1) - float64(*runningVar)))
}

func batchNorm(k *backend.BatchNorm) {
	each(k.Channels, k.Batch*k.Plane, func(channel int64) {
		if k.Training != 0 {
			measure(k, channel)
		}
		mean, invStd := statistics(&k.Norm, channel)
		scale, bias := invStd**ofChannel(k.Weight, channel), *ofChannel(k.Bias, channel)
		for image := range k.Batch {
			out := plane(&k.Norm, k.Out, image, channel)
			for i, x := range plane(&k.Norm, k.In, image, channel) {
				out[i] = (x-mean)*scale + bias
			}
		}
	})
}

func batchNormGrad(k *backend.BatchNormGrad) {
	each(k.Channels, k.Batch*k.Plane, func(channel int64) {
		mean, invStd := statistics(&k.Norm, channel)
		var sum, dot float64
		for image := range k.Batch {
			in := plane(&k.Norm, k.In, image, channel)
			for i, g := range plane(&k.Norm, k.Grad, image, channel) {
				sum += float64(g)
				dot += float64(g * (in[i] - mean))
			}
		}
		*ofChannel(k.BiasGrad, channel) = float32(sum)
		*ofChannel(k.WeightGrad, channel) = float32(dot) * invStd

		var shift, slope float32 // what reaches the input through the batch's own statistics
		if k.Training != 0 {
			count := float64(k.Batch * k.Plane)
			shift, slope = float32(sum/count), float32(dot/count)*invStd*invStd
		}
		scale := invStd * *ofChannel(k.Weight, channel)
		for image := range k.Batch {
			in, out := plane(&k.Norm, k.In, image, channel), plane(&k.Norm, k.InGrad, image, channel)
			for i, g := range plane(&k.Norm, k.Grad, image, channel) {
				out[i] = (g - shift - (in[i]-mean)*slope) * scale
			}
		}
	})
}
