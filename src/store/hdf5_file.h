/* An open HDF5 file, and the lock that every call into HDF5 must hold, since the library may be
 * built without its own. HDF5 prints nothing. Errors give the cause; callers add the path. */
#ifndef LLMBATCH_STORE_HDF5_FILE_H
#define LLMBATCH_STORE_HDF5_FILE_H

#include "hdf5_driver.h"
#include "llmbatch/store/columns.h"

/* All zeros is a closed file. An open one must not move. */
typedef struct {
    hid_t id;
    DriverFile io;
} Hdf5File;

/* These take the lock themselves, and borrow the descriptor until the file is closed. After a
 * failure the file must still be closed. Closing it closes its datasets. */
MUST_CHECK bool hdf5_create(Hdf5File *file, int descriptor, Error *error);
MUST_CHECK bool hdf5_open(Hdf5File *file, int descriptor, Error *error);
MUST_CHECK bool hdf5_close(Hdf5File *file, Error *error);

/* Closes a file, if it is open, that was only read or that nobody will read. */
void hdf5_discard(Hdf5File *file);

void hdf5_enter(void);

/* Releases the lock. Fails if `ok` is false, if a call into HDF5 failed since hdf5_enter(), or if a
 * read or write of the file ever did. */
MUST_CHECK bool hdf5_leave(const Hdf5File *file, bool ok, Error *error);

/* The rest need the lock. */

/* Closes an identifier of any kind, unless it is invalid; hdf5_leave() reports a failure. */
void hdf5_release(hid_t id);

/* Borrowed. */
hid_t hdf5_element_type(ElementType type);

#endif
