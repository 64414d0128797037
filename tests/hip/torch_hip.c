/* What the binding calls of a ROCm build of libtorch. Preloaded as libtorch_hip.so, it makes any PyTorch pass
 * for one. */
#include <stdint.h>

void* current_streams[8];

int32_t aoti_torch_get_current_cuda_stream(int32_t device, void** stream) {
  *stream = current_streams[device];
  return 0;
}

int32_t aoti_torch_get_current_device_index(int32_t* device) {
  *device = 0;
  return 0;
}

int32_t aoti_torch_create_device_guard(int32_t device, void** guard) {
  *guard = &current_streams[device];
  return 0;
}

int32_t aoti_torch_delete_device_guard(void* guard) { return guard == 0; }
