// One thread for each element of y. The engine defines the constants in capitals ahead of this text.
extern "C" __global__ void conv_forward_naive_kernel(const float* x, const float* w, float* y) {
    const long long index = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= N * K * OH * OW) return;
    const long long ow = index % OW, oh = index / OW % OH, k = index / (OW * OH) % K, n = index / (OW * OH * K);
    const long long first_channel = k / (K / GROUPS) * GROUP_CHANNELS;

    float sum = 0;
    for (long long c = 0; c < GROUP_CHANNELS; ++c) {
        for (long long r = 0; r < R; ++r) {
            for (long long s = 0; s < S; ++s) {
                const long long row = oh * STRIDE_H + (FLIP ? R - 1 - r : r) * DILATION_H - PAD_H;
                const long long column = ow * STRIDE_W + (FLIP ? S - 1 - s : s) * DILATION_W - PAD_W;
                const bool inside = row >= 0 && row < H && column >= 0 && column < W;
                const float pixel = inside ? x[n * X_N + (first_channel + c) * X_C + row * X_H + column * X_W] : 0;
                sum += pixel * w[k * W_K + c * W_C + r * W_R + s * W_S];
            }
        }
    }
    y[n * Y_N + k * Y_K + oh * Y_H + ow * Y_W] = sum;
}
