package backend

// Kernel is one of the argument structs below.
//
// A card receives the struct as it is, so each has a twin in engine/cuda/kernels.cu, and every field
// is eight bytes wide to leave no padding to disagree on. A uint64 is an address. Unless a field says
// otherwise, it is that of contiguous float32 values, and nothing is empty.
type Kernel interface{ kernel() }

func (*Map) kernel()           {}
func (*Random) kernel()        {}
func (*Reduce) kernel()        {}
func (*Gemm) kernel()          {}
func (*Unfold) kernel()        {}
func (*Fold) kernel()          {}
func (*MaxPool) kernel()       {}
func (*MaxPoolGrad) kernel()   {}
func (*BatchNorm) kernel()     {}
func (*BatchNormGrad) kernel() {}
func (*Gather) kernel()        {}
func (*ScatterAdd) kernel()    {}
func (*LogSoftmax) kernel()    {}
func (*NLL) kernel()           {}
func (*NLLGrad) kernel()       {}
func (*LU) kernel()            {}
func (*LUInverse) kernel()     {}
func (*Adam) kernel()          {}

// Flag is a bool of eight bytes.
type Flag int64

// FlagOf converts a bool.
func FlagOf(set bool) Flag {
	if set {
		return 1
	}
	return 0
}

// MaxDims is the most dimensions that a tensor may have.
const MaxDims = 6

// Op is the function that a Map applies to its inputs a and b, and its scalars α and β.
type Op int64

// The functions of Map.
const (
	OpFill        Op = iota // α
	OpCopy                  // a
	OpCopyInt64             // a, where it and the output are int64
	OpAffine                // αa + β
	OpPow                   // a^α
	OpClampMin              // max(a, α)
	OpExp                   // e^a
	OpLog                   // ln a
	OpSqrt                  // √a
	OpTanh                  // tanh a
	OpSigmoid               // 1 / (1 + e^-a)
	OpAdd                   // a + αb
	OpMul                   // ab
	OpDiv                   // a / b
	OpReLUGrad              // 0 where b ≤ 0, else a
	OpClampGrad             // a where b ≥ α, else 0
	OpPowGrad               // a α b^(α-1)
	OpSqrtGrad              // a / 2b
	OpTanhGrad              // a (1 - b²)
	OpSigmoidGrad           // a b (1 - b)
)

// Operand is a strided array. Strides count elements, and are 0 where it is broadcast.
type Operand struct {
	Address uint64
	Strides [MaxDims]int64
}

// Map applies Op to each element. An input that Op does not read has address 0. Dims is at least 1.
type Map struct {
	Op          Op
	Dims        int64
	Shape       [MaxDims]int64
	Out, A, B   Operand
	Alpha, Beta float64
}

// Random writes Scale·r + Shift, where r is uniform in [0, 1) or standard normal. Element i depends
// on Seed and i alone, so that every device and every split of the work gives the same numbers.
type Random struct {
	Out          uint64
	Count, Seed  int64
	Normal       Flag
	Scale, Shift float64
}

// Reduce sums In [Outer, Length, Inner], or its squares, into Out [Outer, Inner], times Scale.
type Reduce struct {
	Out, In              uint64
	Outer, Length, Inner int64
	Squares              Flag
	Scale                float64
}

// Matrix is an input of Gemm, stored by rows that are Stride apart, or by columns if Transposed.
type Matrix struct {
	Address    uint64
	Stride     int64
	Transposed Flag
}

// Gemm sets Out [M, N] to A [M, K] times B [K, N], or adds that to it.
type Gemm struct {
	Out        uint64
	A, B       Matrix
	M, N, K    int64
	Accumulate Flag
}

// Window is a square that slides over images [Batch, Channels, Height, Width].
type Window struct {
	Batch, Channels, Height, Width int64
	Size, Stride, Padding          int64
	OutHeight, OutWidth            int64
}

// Unfold lays out each window as a column of Columns [Channels·Size·Size, Batch·OutHeight·OutWidth].
type Unfold struct {
	Columns, Images uint64
	Window
}

// Fold is Unfold's adjoint: it sets each pixel to the sum of its places in Columns.
type Fold Unfold

// MaxPool writes each window's largest pixel to Pooled, and its place in the plane to Indices (int64).
type MaxPool struct {
	Pooled, Indices, Images uint64
	Window
}

// MaxPoolGrad sets each pixel of Images to the sum of the Pooled gradients whose index names it.
type MaxPoolGrad MaxPool

// Norm is what both directions of batch normalization know, for In [Batch, Channels, Plane].
// In training the statistics are the batch's Mean and InvStd, and otherwise the running ones.
type Norm struct {
	In, Weight, Mean, InvStd, RunningMean, RunningVar uint64
	Batch, Channels, Plane                            int64
	Training                                          Flag
	Epsilon                                           float64
}

// BatchNorm normalizes. In training it first writes Mean and InvStd, and moves the running statistics.
type BatchNorm struct {
	Norm
	Out, Bias uint64
	Momentum  float64
}

// BatchNormGrad writes BatchNorm's three gradients.
type BatchNormGrad struct {
	Norm
	Grad, InGrad, WeightGrad, BiasGrad uint64
}

// Gather copies the rows of Table that Indices [Count] (int64) name to Rows [Count, Width].
type Gather struct {
	Rows, Table, Indices uint64
	Count, Width         int64
}

// ScatterAdd adds Alpha times each of Rows to the row of Table that Indices names.
type ScatterAdd struct {
	Gather
	Alpha float64
}

// LogSoftmax works on each row of In [Rows, Columns].
type LogSoftmax struct {
	Out, In       uint64
	Rows, Columns int64
}

// NLL writes to Loss the mean over rows of -Scores[row, Targets[row]]. Targets are int64.
type NLL struct {
	Loss, Scores, Targets uint64
	Rows, Columns         int64
}

// NLLGrad writes the gradient of Scores, given in Loss the share of its gradient that falls to each row.
type NLLGrad NLL

// LU factors Matrices [Batch, N, N] in place with partial pivoting. Pivots [Batch, N] (int64) are the
// rows swapped in, and Sign and LogAbs [Batch] describe the determinant.
type LU struct {
	Matrices, Pivots, Sign, LogAbs uint64
	Batch, N                       int64
}

// LUInverse writes the transposed inverses of the matrices that LU factored.
type LUInverse struct {
	Out, Matrices, Pivots uint64
	Batch, N              int64
}

// Adam moves both averages, then Weights by StepSize·Mean / (√Square / Correction + Epsilon).
type Adam struct {
	Weights, Grad, Mean, Square                 uint64
	Count                                       int64
	Beta1, Beta2, StepSize, Correction, Epsilon float64
}
