/* Takes the CUDA back end's place in a build without nvcc. */
#include "llmbatch/backend/backend.h"

const Backend *cuda_backend(void) {
    return NULL;
}
