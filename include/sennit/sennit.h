/* All of Sennit's C ABI. base.h states the rules that it keeps. */
#ifndef SENNIT_SENNIT_H_
#define SENNIT_SENNIT_H_

#include <sennit/base.h>
#include <sennit/comm.h>
#include <sennit/fp8.h>
#include <sennit/mhc.h>
#include <sennit/mhc_backward.h>
#include <sennit/moe.h>
#include <sennit/pack.h>
#include <sennit/partition.h>

#endif /* SENNIT_SENNIT_H_ */
