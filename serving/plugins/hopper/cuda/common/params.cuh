// The types of kernel parameters. jit/signature.py reads them from the source, and checks every launch against them.
//
// A parameter is an `int` or a tensor. `In<bf16, int4>` is a read-only BF16 tensor that the kernel accesses as int4.
// To the compiler it is a plain `const int4*`.

using i64 = long long;
struct bf16;
struct e4m3;
template <class... Dtypes> struct AnyOf;

template <class Dtype, class Access = Dtype> using In = const Access*;
template <class Dtype, class Access = Dtype> using Out = Access*;
// May be null, which is None in Python.
template <class Tensor> using Optional = Tensor;
