import java.io.IOException;
import java.net.InetSocketAddress;
import java.util.List;
import java.util.concurrent.TimeUnit;
import org.apache.beam.model.pipeline.v1.Endpoints.ApiServiceDescriptor;
import org.apache.beam.runners.flink.FlinkJobInvoker;
import org.apache.beam.runners.flink.FlinkJobServerDriver;
import org.apache.beam.runners.flink.FlinkJobServerDriver.FlinkServerConfiguration;
import org.apache.beam.runners.jobsubmission.JobServerDriver;
import org.apache.beam.sdk.fn.server.ServerFactory;
import org.apache.beam.sdk.io.FileSystems;
import org.apache.beam.sdk.options.PipelineOptionsFactory;
import org.apache.beam.vendor.grpc.v1p69p0.io.grpc.BindableService;
import org.apache.beam.vendor.grpc.v1p69p0.io.grpc.Server;
import org.apache.beam.vendor.grpc.v1p69p0.io.grpc.netty.NettyServerBuilder;

/**
 * Beam's Flink job server, listening on loopback alone. The stock main class listens on every
 * interface whatever --job-host says, and runs any command that a client sends it.
 */
public class LoopbackJobServer extends JobServerDriver {
  LoopbackJobServer(FlinkServerConfiguration config) {
    super(config, new Loopback(), new Loopback(), () -> FlinkJobInvoker.create(config));
  }

  public static void main(String[] arguments) {
    FileSystems.setDefaultPipelineOptions(PipelineOptionsFactory.create());
    new LoopbackJobServer(FlinkJobServerDriver.parseArgs(arguments)).run();
  }

  static class Loopback extends ServerFactory {
    private static final String HOST = "127.0.0.1";

    @Override
    public Server allocateAddressAndCreate(
        List<BindableService> services, ApiServiceDescriptor.Builder address) throws IOException {
      Server server = listen(services, 0);
      address.setUrl(HOST + ":" + server.getPort());
      return server;
    }

    @Override
    public Server create(List<BindableService> services, ApiServiceDescriptor address)
        throws IOException {
      String url = address.getUrl();
      return listen(services, Integer.parseInt(url.substring(url.lastIndexOf(':') + 1)));
    }

    private static Server listen(List<BindableService> services, int port) throws IOException {
      NettyServerBuilder builder =
          NettyServerBuilder.forAddress(new InetSocketAddress(HOST, port))
              .maxInboundMessageSize(Integer.MAX_VALUE)
              .permitKeepAliveTime(10, TimeUnit.SECONDS);
      services.forEach(builder::addService);
      return builder.build().start();
    }
  }
}
