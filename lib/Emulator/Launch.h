// Runs a grid, one workgroup after the other.

#ifndef KVQ_EMULATOR_LAUNCH_H
#define KVQ_EMULATOR_LAUNCH_H

#include "Program.h"
#include "Stats.h"
#include "kvq/Emulator/Api.h"

namespace kvq::emulator {

LaunchStats runLaunch(CodeObject &object, Program &program,
                      const KvqEmulatorLaunch &launch);

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_LAUNCH_H
