// Turns a fault inside an emulated launch into a result, so that the process lives to shrink it.
// It is compiled apart from the kernel, whose names may clash with those in these headers.
#include <setjmp.h>
#include <signal.h>

typedef void Entry(const void* kernel, const void* params, const void* launch);

static const int FAULTS[] = {SIGSEGV, SIGBUS, SIGFPE};
static struct sigaction earlier[NSIG];
static thread_local sigjmp_buf* way_out;

static void on_fault(int number) {
  if (way_out) siglongjmp(*way_out, number);
  // The fault is another thread's. It happens again on return, and goes to its own handler.
  sigaction(number, &earlier[number], nullptr);
}

// Returns the signal that stopped the launch, or 0. One launch runs at a time.
extern "C" int attnfuzz_trap(Entry* entry, const void* kernel, const void* params, const void* launch) {
  struct sigaction trap = {};
  trap.sa_handler = on_fault;
  trap.sa_flags = SA_ONSTACK | SA_NODEFER;
  for (int number : FAULTS) sigaction(number, &trap, &earlier[number]);
  sigjmp_buf here;
  volatile int stopped_by = 0;
  switch (sigsetjmp(here, 0)) {
    case 0:
      way_out = &here;
      entry(kernel, params, launch);
      break;
    case SIGFPE:
      stopped_by = SIGFPE;
      break;
    default:
      stopped_by = SIGSEGV;
  }
  way_out = nullptr;
  for (int number : FAULTS) sigaction(number, &earlier[number], nullptr);
  return stopped_by;
}
