// Calls a cpu bundle's kernel as a host of its own would, under qemu-user.
//
//   run-kernel LIBRARY KERNEL MEMORY POINTERS SCALARS
//
// MEMORY is a file that begins with a 64-bit word for each argument. A
// pointer's is an offset into that file.

#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

typedef const char *(*Kernel)(void **arguments);

static int fail(const char *message) {
  fprintf(stderr, "%s\n", message);
  return 1;
}

int main(int argc, char **argv) {
  enum { MostArguments = 256 };
  void *library = argc == 6 ? dlopen(argv[1], RTLD_NOW) : NULL;
  Kernel kernel = library ? (Kernel)dlsym(library, argv[2]) : NULL;
  if (!kernel)
    return fail("cannot load the kernel");
  const int file = open(argv[3], O_RDWR);
  uint64_t *words = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE,
                         MAP_SHARED, file, 0);
  const long pointers = strtol(argv[4], NULL, 10);
  const long count = pointers + strtol(argv[5], NULL, 10);
  if (words == MAP_FAILED || count > MostArguments)
    return fail("cannot read the arguments");
  void *arguments[MostArguments];
  for (long i = 0; i < count; ++i) {
    words[i] += i < pointers ? (uintptr_t)words : 0;
    arguments[i] = &words[i];
  }
  const char *message = kernel(arguments);
  return message ? fail(message) : 0;
}
