/* An HDF5 file driver over a descriptor that the caller opens, syncs and closes.
 *
 * It takes no file locks, which NFS and Lustre may lack. And it never tells HDF5 that a write
 * failed: HDF5 can lose such an error, and does not survive a failed close. The cause is kept in
 * `failure` instead, later writes are dropped, and the caller must look there. */
#ifndef LLMBATCH_STORE_HDF5_DRIVER_H
#define LLMBATCH_STORE_HDF5_DRIVER_H

#include <hdf5.h>

/* Holds the superblock and the root's attributes. */
enum { HEAD_BYTES = 4096 };

typedef struct {
    int descriptor;
    int failure;       /* errno of the first read or write that failed, or 0 */
    haddr_t size;      /* of the file */
    haddr_t allocated; /* the size that HDF5 means it to have */
    haddr_t sent;      /* how much of it is on its way to the disk */
    /* The first bytes of a file that is only read, fetched without HDF5's lock, so that threads
     * that want a part's attributes wait for the file server side by side. */
    size_t head_size;
    char head[HEAD_BYTES];
} DriverFile;

/* Makes the file access list lead to `file`, which must outlive what is opened with it.
 * For use between hdf5_enter() and hdf5_leave(). */
herr_t hdf5_driver_select(hid_t access, DriverFile *file);

#endif
