// One thread for each element. The engine defines the constants in capitals ahead of this text.
extern "C" __global__ void relu_forward_kernel(const float* x, float* y) {
    long long index = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= SIZE) return;
    const long long dims[] = DIMS, x_strides[] = X_STRIDES, y_strides[] = Y_STRIDES;
    for (int axis = RANK - 1; axis >= 0; --axis) {
        x += index % dims[axis] * x_strides[axis];
        y += index % dims[axis] * y_strides[axis];
        index /= dims[axis];
    }
    *y = *x <= 0 ? 0 : *x;  // NaN fails the comparison, so it passes through
}
