#include "hdf5_file.h"

#include <errno.h>
#include <sys/stat.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/thread.h"
#include "zstd_filter.h"

enum { MAX_INLINE_ATTRIBUTES = 64 };

/* The lock guards the rest. */
static pthread_mutex_t library_lock = PTHREAD_MUTEX_INITIALIZER;
static bool library_ready;
static hid_t float16_type;
static Error first_failure; /* since hdf5_enter(); empty if there was none */

static herr_t note_cause(unsigned depth, const H5E_error2_t *entry, void *unused) {
    (void)depth, (void)unused;
    if (!first_failure.message[0]) {
        error_set(&first_failure, "HDF5 reports: %s", entry->desc ? entry->desc : "a failure");
    }
    return 0;
}

/* HDF5 calls this in place of printing. The walk starts at the root cause. */
static herr_t note_failure(hid_t stack, void *unused) {
    return H5Ewalk2(stack, H5E_WALK_UPWARD, note_cause, unused);
}

static void prepare_library(void) {
    /* HDF5's exit handler would write to files that other threads still have open. This fails only
     * if it was asked for before. */
    (void)H5dont_atexit();
    REQUIRE(H5Zregister(&zstd_filter_class) >= 0);
    float16_type = H5Tcopy(H5T_IEEE_F32LE);
    REQUIRE(H5Tset_fields(float16_type, 15, 10, 5, 0, 10) >= 0 &&
            H5Tset_size(float16_type, 2) >= 0 && H5Tset_ebias(float16_type, 15) >= 0);
    library_ready = true;
}

void hdf5_enter(void) {
    mutex_lock(&library_lock);
    if (!library_ready) {
        prepare_library();
    }
    /* Each time, because a thread-safe HDF5 keeps this for each thread. */
    REQUIRE(H5Eset_auto2(H5E_DEFAULT, note_failure, NULL) >= 0);
    first_failure.message[0] = '\0';
}

bool hdf5_leave(const Hdf5File *file, bool ok, Error *error) {
    if (file->io.failure) {
        char storage[128];
        ok = FAIL(error, "%s", strerror_r(file->io.failure, storage, sizeof storage));
        error->system_code = file->io.failure;
    } else if (first_failure.message[0]) {
        ok = FAIL(error, "%s", first_failure.message);
    }
    mutex_unlock(&library_lock);
    return ok;
}

void hdf5_release(hid_t id) {
    if (id > 0) {
        (void)H5Idec_ref(id); /* note_failure() hears of it */
    }
}

hid_t hdf5_element_type(ElementType type) {
    const hid_t types[] = {[ELEMENT_UINT8] = H5T_STD_U8LE,
                           [ELEMENT_INT32] = H5T_STD_I32LE,
                           [ELEMENT_INT64] = H5T_STD_I64LE,
                           [ELEMENT_FLOAT16] = float16_type,
                           [ELEMENT_FLOAT32] = H5T_IEEE_F32LE};
    return types[type];
}

/* The format of HDF5 1.10 is the oldest in which all metadata has checksums. Later libraries must
 * write that one too, so that 1.10 can read their files. */
bool hdf5_create(Hdf5File *file, int descriptor, Error *error) {
    *file = (Hdf5File){.io.descriptor = descriptor};
    hdf5_enter();
    hid_t access = H5Pcreate(H5P_FILE_ACCESS);
    hid_t creation = H5Pcreate(H5P_FILE_CREATE);
    if (hdf5_driver_select(access, &file->io) >= 0 &&
        H5Pset_libver_bounds(access, H5F_LIBVER_V110, H5F_LIBVER_V110) >= 0 &&
        H5Pset_obj_track_times(creation, false) >= 0 &&
        H5Pset_attr_phase_change(creation, MAX_INLINE_ATTRIBUTES, MAX_INLINE_ATTRIBUTES) >= 0) {
        file->id = H5Fcreate("part", H5F_ACC_TRUNC, creation, access);
    }
    hdf5_release(creation);
    hdf5_release(access);
    return hdf5_leave(file, file->id > 0, error);
}

bool hdf5_open(Hdf5File *file, int descriptor, Error *error) {
    *file = (Hdf5File){.io.descriptor = descriptor};
    DriverFile *io = &file->io;
    struct stat status;
    if (fstat(descriptor, &status) == 0 &&
        file_read_at(descriptor, io->head, MIN((size_t)status.st_size, sizeof io->head), 0)) {
        io->size = (haddr_t)status.st_size;
        io->head_size = MIN(io->size, sizeof io->head);
    } else {
        io->failure = errno;
    }
    hdf5_enter();
    hid_t access = H5Pcreate(H5P_FILE_ACCESS);
    if (hdf5_driver_select(access, &file->io) >= 0) {
        file->id = H5Fopen("part", H5F_ACC_RDONLY, access);
    }
    hdf5_release(access);
    return hdf5_leave(file, file->id > 0, error);
}

bool hdf5_close(Hdf5File *file, Error *error) {
    hdf5_enter();
    bool ok = file->id <= 0 || H5Fclose(file->id) >= 0;
    file->id = 0;
    return hdf5_leave(file, ok, error);
}

void hdf5_discard(Hdf5File *file) {
    hdf5_enter();
    hdf5_release(file->id);
    file->id = 0;
    mutex_unlock(&library_lock);
}
