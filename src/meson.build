sources = files(
  'base/address.c',
  'base/address_list.c',
  'base/agree.c',
  'base/clock.c',
  'base/copy.c',
  'base/descriptor.c',
  'base/event_ring.c',
  'base/fork.c',
  'base/handshake.c',
  'base/interface.c',
  'base/log.c',
  'base/address_space.c',
  'base/multimap.c',
  'base/once.c',
  'base/output.c',
  'base/placement.c',
  'base/resolver.c',
  'base/secret.c',
  'base/settings.c',
  'base/shortage.c',
  'base/socket.c',
  'base/status.c',
  'base/table.c',
  'base/text.c',
  'base/thread.c',
  'base/thread_pool.c',
  'base/trial_load.c',
  'device/backing.c',
  'device/buffer.c',
  'device/identify.c',
  'device/memory.c',
  'device/nvtx.c',
  'device/registry.c',
  'transport/mapped/copy_thread.c',
  'transport/mapped/cuda_ipc.c',
  'transport/mapped/batch.c',
  'transport/mapped/bounce.c',
  'transport/mapped/copy_engine.c',
  'transport/mapped/copy_queue.c',
  'transport/mapped/hazards.c',
  'transport/net/am/batch.c',
  'transport/net/am/ep.c',
  'transport/net/am/iface.c',
  'transport/net/am/key_table.c',
  'transport/net/am/link.c',
  'transport/net/am/memory.c',
  'transport/net/am/packing.c',
  'transport/net/am/passive_ep.c',
  'transport/net/am/txq.c',
  'transport/net/gpu_probe.c',
  'transport/net/nics.c',
  'transport/net/submit_queue.c',
  'transport/net/tcp/ep.c',
  'transport/net/tcp/receive.c',
  'transport/net/tcp/send.c',
  'transport/net/tcp/tcp.c',
  'transport/net/tcp/wireup.c',
  'transport/mapped/shm.c',
  'transport/net/topology.c',
  'transport/transport.c',
  'transport/choice.c',
  'transport/mapped/watchdog.c',
  'transport/net/progress_thread.c',
  'proxy/staging/target.c',
  'proxy/fanout.c',
  'proxy/gate.c',
  'proxy/queue.c',
  'proxy/queue_end.c',
  'proxy/queue_append.c',
  'proxy/decode.c',
  'proxy/idle.c',
  'proxy/thread.c',
  'proxy/staging/loopback.c',
  'proxy/observer.c',
  'proxy/proxy.c',
  'proxy/ring.c',
  'proxy/coalesce.c',
  'proxy/staging/initiator.c',
  'proxy/transfer.c',
  'proxy/work.c',
  'core/bootstrap/allgather.c',
  'core/bootstrap/attempts.c',
  'core/bootstrap/connect.c',
  'core/bootstrap/control_thread.c',
  'core/bootstrap/framing.c',
  'core/bootstrap/handshake.c',
  'core/bootstrap/id.c',
  'core/bootstrap/inbox.c',
  'core/bootstrap/launcher.c',
  'core/bootstrap/ancestors.c',
  'core/bootstrap/from_launcher.c',
  'core/bootstrap/key_file.c',
  'core/bootstrap/pmix.c',
  'core/bootstrap/ports.c',
  'core/bootstrap/agreement.c',
  'core/bootstrap/holds.c',
  'core/bootstrap/oob.c',
  'core/bootstrap/oob_list.c',
  'core/bootstrap/rendezvous.c',
  'core/bootstrap/root.c',
  'core/bootstrap/root_listener.c',
  'core/bootstrap/serving.c',
  'core/bootstrap/socks.c',
  'core/bootstrap/survivors.c',
  'core/bootstrap/traffic.c',
  'core/channel/channel.c',
  'core/channel/direct.c',
  'core/channel/handler.c',
  'core/channel/matching.c',
  'core/channel/memory_channel.c',
  'core/channel/on_stream.c',
  'core/channel/port_channel.c',
  'core/channel/port_table.c',
  'core/channel/remote_semaphore.c',
  'core/channel/semaphore.c',
  'core/comm/added_peers.c',
  'core/comm/addresses.c',
  'core/comm/commit.c',
  'core/comm/lifecycle.c',
  'core/comm/locality.c',
  'core/comm/messages.c',
  'core/comm/peer_drop.c',
  'core/comm/split.c',
  'core/comm/grow.c',
  'core/comm/start.c',
  'core/comm/suspend.c',
  'core/connection/connection.c',
  'core/connection/iface.c',
  'core/connection/keys.c',
  'core/connection/peer_access.c',
  'core/connection/select.c',
  'core/connection/transport_queries.c',
  'core/connection/wireup.c',
  'core/observe/counters.c',
  'core/observe/format.c',
  'core/observe/monitor.c',
  'core/observe/observers.c',
  'core/observe/report.c',
  'core/observe/snapshot.c',
  'core/observe/timeline.c',
  'core/observe/trace.c',
  'core/observe/trace_file.c',
  'core/observe/wait_chain.c',
  'core/region/alloc.c',
  'core/region/drop.c',
  'core/region/mapping.c',
  'core/region/region.c',
  'core/region/suspend.c',
  'core/region/view.c',
  'core/staging/staging.c',
  'core/staging/targets.c',
  'core/state/comm.c',
  'core/state/peers.c',
  'core/state/range.c',
  'core/state/requests.c',
  'core/state/service_thread.c',
  'core/state/sync_slots.c',
  'core/team/agree.c',
  'core/team/channel.c',
  'core/team/kept.c',
  'core/team/loss.c',
  'core/team/map.c',
  'core/team/multicast.c',
  'core/team/team.c',
)
dependencies = [threads, cc.find_library('dl', required: false), cc.find_library('m')]
if has_verbs
  sources += files(
    'transport/net/verbs/chain.c',
    'transport/net/verbs/select.c',
    'transport/net/verbs/gid.c',
    'transport/net/verbs/gpu_proof.c',
    'transport/net/verbs/library.c',
    'transport/net/verbs/link.c',
    'transport/net/verbs/nic.c',
    'transport/net/verbs/port.c',
    'transport/net/verbs/queue_pair.c',
    'transport/net/verbs/registration.c',
    'transport/net/verbs/data_path.c',
    'transport/net/verbs/verbs.c',
  )
  dependencies += declare_dependency(compile_args: '-DFERRY_HAS_VERBS')
endif
if ucx.found()
  sources += files(
    'transport/net/ucx/context.c',
    'transport/net/ucx/library.c',
    'transport/net/ucx/ucx.c',
    'transport/net/ucx/ep.c',
  )
  # Only its headers: the library is loaded when the transport starts.
  dependencies += declare_dependency(compile_args: '-DFERRY_HAS_UCX', dependencies: ucx.partial_dependency(compile_args: true))
endif
if libfabric.found()
  sources += files(
    'transport/net/ofi/endpoint.c',
    'transport/net/ofi/gpu_proof.c',
    'transport/net/ofi/libfabric.c',
    'transport/net/ofi/library.c',
    'transport/net/ofi/data_path.c',
    'transport/net/ofi/provider.c',
    'transport/net/ofi/search.c',
  )
  dependencies += declare_dependency(compile_args: '-DFERRY_HAS_LIBFABRIC', dependencies: libfabric.partial_dependency(compile_args: true))
endif
has_nvtx = has_cuda and cc.has_header('nvtx3/nvToolsExt.h', dependencies: cuda_headers)
if has_nvtx
  dependencies += declare_dependency(compile_args: '-DFERRY_HAS_NVTX')
endif
if has_cuda
  sources += files(
    'device/context.c',
    'device/driver.c',
    'device/gpu.c',
    'device/gpu_memory.c',
    'device/gpu_multicast.c',
    'device/gpu_pool.c',
    'device/gpu_rdma.c',
    'device/gpu_vmm.c',
    'device/kernel.c',
    'device/copy_launch.c',
    'device/nvml.c',
    'device/port_kernel.c',
    'device/stream.c',
    'device/user_stream.c',
  )
  embed = [python, files('device/embed.py')]
  foreach kernel : ['copy_kernel', 'port_call']
    fatbin = custom_target(
      input: 'device' / kernel + '.cu',
      output: kernel + '.fatbin',
      depfile: kernel + '.d',
      command: [nvcc, nvcc_arguments, '-MD', '-MF', '@DEPFILE@', '-fatbin', '@INPUT@', '-o', '@OUTPUT@'],
    )
    sources += custom_target(
      input: fatbin,
      output: kernel + '_fatbin.c',
      command: [embed, '@INPUT@', 'ferry_@0@_fatbin'.format(kernel), '@OUTPUT@'],
    )
  endforeach
else
  sources += custom_target(
    input: ['device/gpu.h', 'device/kernel.h', 'device/user_stream.h'],
    output: 'no_cuda.c',
    command: [python, files('device/no_cuda.py'), '@OUTPUT@', '@INPUT@'],
  )
endif

private_headers = include_directories('.')
core_sources = sources
subdir('collective')
subdir('ep')

libferry = both_libraries(
  'ferry',
  sources,
  c_args: ['-DFERRY_VERSION="@0@"'.format(meson.project_version()), '-fno-semantic-interposition'],
  include_directories: [public_headers, private_headers],
  dependencies: dependencies + (has_cuda ? [cuda_headers] : []),
  # Its threads, and the log handler that UCX keeps, would outlive a dlclose().
  link_args: ['-Wl,--version-script=' + meson.current_source_dir() / 'ferry.map', '-Wl,-z,nodelete'],
  link_whole: [span_library, ep_cpu_library],
  link_depends: 'ferry.map',
  # That of the binary interface. A wheel holds no links, so there the file's name is the soname.
  version: is_wheel ? '1' : '1.0.0',
  install: true,
  install_dir: libraries_folder,
)

ferry = declare_dependency(include_directories: public_headers, link_with: libferry.get_shared_lib())
meson.override_dependency('ferry', ferry)

# With the private symbols of ferry.map too.
ferry_private = declare_dependency(include_directories: private_headers, dependencies: [ferry, dependencies])

# For the tests and the comparisons, which reach further inside.
ferry_internal = declare_dependency(
  include_directories: [public_headers, private_headers],
  link_with: libferry.get_static_lib(),
  dependencies: dependencies,
)
