#include "hdf5_driver.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/memory.h"

/* The disk is set to work this often, so that little is left for the last sync. */
static const haddr_t write_back_bytes = 8 * MIB;

typedef struct {
    H5FD_t common; /* HDF5's own part comes first */
    DriverFile *file;
} Handle;

/* HDF5 copies this into the access list. */
typedef struct {
    DriverFile *file;
} Settings;

static DriverFile *file_of(const H5FD_t *handle) {
    return ((const Handle *)handle)->file;
}

static H5FD_t *open_handle(const char *name, unsigned flags, hid_t access, haddr_t limit) {
    (void)name, (void)flags, (void)limit;
    const Settings *settings = H5Pget_driver_info(access);
    if (!settings) {
        return NULL;
    }
    Handle *handle = NEW(Handle);
    handle->file = settings->file;
    return &handle->common;
}

static herr_t close_handle(H5FD_t *handle) {
    free(handle);
    return 0;
}

/* HDF5 may not allocate in blocks: what it left unused of them would be under no checksum. */
static herr_t list_features(const H5FD_t *handle, unsigned long *features) {
    (void)handle;
    *features = H5FD_FEAT_ACCUMULATE_METADATA;
    return 0;
}

static haddr_t get_allocated(const H5FD_t *handle, H5FD_mem_t kind) {
    (void)kind;
    return file_of(handle)->allocated;
}

static herr_t set_allocated(H5FD_t *handle, H5FD_mem_t kind, haddr_t size) {
    (void)kind;
    file_of(handle)->allocated = size;
    return 0;
}

static haddr_t get_size(const H5FD_t *handle, H5FD_mem_t kind) {
    (void)kind;
    return file_of(handle)->size;
}

/* HDF5 expects zeros past the end. */
static herr_t read_bytes(H5FD_t *handle, H5FD_mem_t kind, hid_t transfer, haddr_t offset,
                         size_t size, void *data) {
    (void)kind, (void)transfer;
    DriverFile *file = file_of(handle);
    size_t present = offset < file->size ? MIN(size, file->size - offset) : 0;
    memset((char *)data + present, 0, size - present);
    if (offset + present <= file->head_size) {
        memcpy(data, file->head + offset, present);
        return 0;
    }
    if (file_read_at(file->descriptor, data, present, (int64_t)offset)) {
        return 0;
    }
    file->failure = file->failure ? file->failure : errno;
    return -1;
}

static herr_t write_bytes(H5FD_t *handle, H5FD_mem_t kind, hid_t transfer, haddr_t offset,
                          size_t size, const void *data) {
    (void)kind, (void)transfer;
    DriverFile *file = file_of(handle);
    if (!file->failure && !file_write_at(file->descriptor, data, size, (int64_t)offset)) {
        file->failure = errno;
    }
    file->size = MAX(file->size, offset + size);
    if (file->size >= file->sent + write_back_bytes) {
        /* Only a hint: the sync before publishing reports what fails. */
        (void)sync_file_range(file->descriptor, (off_t)file->sent, (off_t)(file->size - file->sent),
                              SYNC_FILE_RANGE_WRITE);
        file->sent = file->size;
    }
    return 0;
}

static herr_t fit_size(H5FD_t *handle, hid_t transfer, hbool_t closing) {
    (void)transfer, (void)closing;
    DriverFile *file = file_of(handle);
    if (!file->failure && file->size != file->allocated &&
        ftruncate(file->descriptor, (off_t)file->allocated) != 0) {
        file->failure = errno;
    }
    file->size = file->allocated;
    return 0;
}

static const H5FD_class_t driver_class = {
#ifdef H5FD_CLASS_VERSION /* since HDF5 1.14 */
    .version = H5FD_CLASS_VERSION,
    .value = H5_VFD_RESERVED, /* the first number that is not one of HDF5's own */
#endif
    .name = "llmbatch",
    .maxaddr = INT64_MAX,
    .fc_degree = H5F_CLOSE_STRONG,
    .fapl_size = sizeof(Settings),
    .open = open_handle,
    .close = close_handle,
    .query = list_features,
    .get_eoa = get_allocated,
    .set_eoa = set_allocated,
    .get_eof = get_size,
    .read = read_bytes,
    .write = write_bytes,
    .truncate = fit_size,
    .fl_map = H5FD_FLMAP_DICHOTOMY,
};

herr_t hdf5_driver_select(hid_t access, DriverFile *file) {
    static hid_t driver = H5I_INVALID_HID;
    if (driver < 0) {
        driver = H5FDregister(&driver_class);
    }
    return H5Pset_driver(access, driver, &(Settings){file});
}
