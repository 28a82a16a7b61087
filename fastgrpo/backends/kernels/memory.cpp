// A page costs more to get from the system than most kernels take to fill it.
#include <malloc.h>
#include <sys/mman.h>

// Makes glibc reuse the memory of freed tensors, which it would otherwise hand back after every pass.
extern "C" void keep_freed_memory() {
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 1 << 30);
}

extern "C" void prefer_huge_pages(char* start, long bytes) {
    long into_page = (long)start % 4096;
    madvise(start - into_page, bytes + into_page, MADV_HUGEPAGE);
}
