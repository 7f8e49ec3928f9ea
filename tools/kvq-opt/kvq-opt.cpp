#include "kvq/Compiler/kvq.h"

int main(int argc, char **argv) { return kvqOptMain(argc, argv); }
