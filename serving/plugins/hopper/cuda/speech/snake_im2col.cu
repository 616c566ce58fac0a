// Prepares the input of a 1D convolution that runs as a GEMM: applies the Snake activation, zeroes the samples before
// the start of each stream, and writes each sample once for every tap that reads it. A thread handles eight channels.
//
// Compile-time parameters: THREADS.

#include "common/vec8.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
snake_im2col(In<bf16, int4> input, Optional<In<float, float2>> snake, In<int> start_frames, Out<bf16, int4> output,
             int length, int channel_vectors, int taps, int dilation, int samples_per_frame, int first_sample) {
  const int at = blockIdx.x * THREADS + threadIdx.x, row = blockIdx.y;
  const int sample = at / channel_vectors, vector = at % channel_vectors;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (sample >= length) return;

  Vec8 values = widen(load(input + u64(row) * length * channel_vectors + at));
  const bool in_stream = i64(load(start_frames + row)) * samples_per_frame + first_sample + sample >= 0;
  if (snake) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float2 channel = __ldg(snake + 8 * vector + i);
      const float sine = sinpif(channel.x * values.at[i]);
      values.at[i] += channel.y * sine * sine;
    }
  }
  const int4 result = in_stream ? values.bf16() : int4{};
  const int output_length = length - (taps - 1) * dilation;
  for (int tap = 0; tap < taps; ++tap) {
    const int step = sample - tap * dilation;
    if (step >= 0 && step < output_length) output[((u64(row) * output_length + step) * taps + tap) * channel_vectors + vector] = result;
  }
}
