#include "RegisterFile.h"

#include "Fault.h"

namespace kvq::emulator {

void RegisterFile::reset() { status.fill(Status::Untouched); }

void RegisterFile::define(unsigned id, uint32_t value) {
  real.scalars[id] = value;
  status[id] = Status::Same;
}

void RegisterFile::define(unsigned id, const Row &values) {
  real.row(id) = values;
  status[id] = Status::Same;
}

void RegisterFile::materialize(unsigned id) {
  if (status[id] == Status::Same) {
    if (id >= kFirstVgpr)
      shadow.row(id) = real.row(id);
    else
      shadow.scalars[id] = real.scalars[id];
  } else if (status[id] == Status::Untouched) {
    if (id >= kFirstVgpr) {
      real.row(id).fill(0);
      shadow.row(id).fill(~0U);
    } else {
      real.scalars[id] = 0;
      shadow.scalars[id] = id == kScc ? 1 : ~0U;
    }
    status[id] = Status::Differs;
    origins[id] = {nullptr, id, nullptr};
  }
}

void RegisterFile::fork() {
  forked = true;
  cause.reset();
  shadow.setPair(kExec, real.exec());
  shadow.flushesF32Denormals = real.flushesF32Denormals;
  shadow.ieeeMode = real.ieeeMode;
  for (unsigned id : current->writes)
    materialize(id);
  for (unsigned id : current->reads) {
    materialize(id);
    if (status[id] == Status::Differs && !cause) {
      cause = origins[id];
      if (!cause->reader)
        cause->reader = current;
    }
  }
}

void RegisterFile::join() {
  for (unsigned id : current->writes) {
    bool same = id >= kFirstVgpr ? real.row(id) == shadow.row(id)
                                 : real.scalars[id] == shadow.scalars[id];
    status[id] = same ? Status::Same : Status::Differs;
    if (cause)
      origins[id] = *cause;
    if (!same && (id == kExec || id == kExec + 1))
      fail("an undefined value reaches EXEC; {0}", describeOrigin(id));
  }
}

void RegisterFile::loadsUndefined(const char *memory) {
  if (!forked)
    fork();
  cause = {memory, 0, current};
}

void RegisterFile::compare(const Operand &operand, uint64_t lanes,
                           const char *use, uint32_t bits) const {
  for (unsigned id = operand.id; id < operand.id + operand.count; ++id) {
    if (status[id] == Status::Same)
      continue;
    forEachLane(lanes, [&](unsigned lane) {
      if (id < kFirstVgpr) {
        if ((real.scalars[id] ^ shadow.scalars[id]) & bits)
          fail("an undefined value in {0} reaches {1}; {2}", registerName(id),
               use, describeOrigin(id));
      } else if ((real.row(id)[lane] ^ shadow.row(id)[lane]) & bits) {
        fail("an undefined value in lane {0} of {1} reaches {2}; {3}", lane,
             registerName(id), use, describeOrigin(id));
      }
    });
  }
}

std::string RegisterFile::describeOrigin(unsigned id) const {
  const Origin &origin = origins[id];
  std::string storage = origin.memory ? origin.memory : registerName(origin.id);
  return llvm::formatv(
      "the likely source is {0} that nothing wrote, read at {1}", storage,
      (origin.reader ? origin.reader : current)->describe());
}

} // namespace kvq::emulator
